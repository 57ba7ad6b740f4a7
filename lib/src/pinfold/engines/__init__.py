"""The training frameworks. Only this package and `export` import one."""
