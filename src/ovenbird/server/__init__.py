"""OpenAI's API over Ovenbird's public one.

`protocol` turns requests into answers and knows nothing of HTTP, so `batch` uses it without the `server` extra.
`app`, `guards` and `standalone` put it on a socket, and `cluster` on Ray.
"""
