"""Speculative decoding: the drafter in one graph, and verifying its drafts."""
