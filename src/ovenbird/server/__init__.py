"""OpenAI's API over Ovenbird's public one.

`openai` turns requests into answers and knows nothing of HTTP, so `batch` uses it without the `server` extra.
`http` puts it on a socket, and `cluster` on Ray.
"""
