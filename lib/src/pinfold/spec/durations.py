"""Lengths of time, as people read them."""


def duration(seconds: float) -> str:
    if seconds >= 2 * 86_400:
        return f"{seconds / 86_400:,.1f} days"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}h{minutes % 60:02}m" if minutes >= 60 else f"{minutes}m{rest:02}s"


def time_left(seconds: float, share: float) -> str:
    """Estimate the time left from the time taken and the share done, or return "" if unknown."""
    return f"{duration(seconds * (1 - share) / share)} left" if 0 < share < 1 else ""
