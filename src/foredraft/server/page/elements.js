// Finds and makes the page's elements.

export const $ = (id) => document.getElementById(id);

export function add(parent, tag, className = "", textContent = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent }, className && { className }));
}
