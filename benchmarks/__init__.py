"""Run: uv run -m benchmarks"""
