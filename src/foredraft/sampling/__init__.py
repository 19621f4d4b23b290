"""From logits to a token: penalties, filters, grammar masks and keyed noise."""
