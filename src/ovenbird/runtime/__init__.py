"""The engine proper: it turns many sequences of token ids into batched steps of one program.

It knows no text and no files. Read pages, sequence, prefix_cache, job, scheduler, costs, step and driver, in order.
"""
