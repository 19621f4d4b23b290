// Requests to the server. Every failure becomes an error whose message a person can act on.

class ServerError extends Error {
  constructor(message, { status, code } = {}) {
    super(message);
    Object.assign(this, { status, code });
  }
}

function unlessAborted(message) {
  return (error) => {
    throw error.name === "AbortError" ? error : new ServerError(message);
  };
}

/** Sends a request, as a POST if it has a body, and returns the response if it succeeded. */
export async function call(path, key, body, signal) {
  if (!/^[!-~]*$/.test(key)) {
    throw new ServerError("An API key has only ASCII letters, digits and signs; check its dashes and quotes.", { status: 401 });
  }
  const headers = { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) };
  const options = { headers, signal, ...(body && { method: "POST", body: JSON.stringify(body) }) };
  const response = await fetch(path, options).catch(unlessAborted("The server cannot be reached; check that it is running."));
  if (response.ok) return response;
  const { status } = response;
  if (status === 401) throw new ServerError(key ? "That key is wrong." : "This server needs its API key.", { status });
  const error = (await response.json().catch(() => null))?.error;
  throw new ServerError(error?.message ?? `The server answered ${status}.`, { status, code: error?.code });
}

/** Yields the JSON of each server-sent event, up to the one that ends the reply. */
export async function* events(response) {
  const lost = "The connection to the server was lost.";
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(unlessAborted(lost));
  let pending = "";
  for (let part = await read(); !part.done; part = await read()) {
    const lines = (pending + part.value).split("\n");
    pending = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const event = JSON.parse(line.slice("data: ".length));
      if (event.error) throw new ServerError(event.error.message);
      yield event;
    }
  }
  throw new ServerError(lost);
}
