"""The base of all settings, and the settings that several kinds of node share."""
