"""The harness's own functions on a corpus."""
