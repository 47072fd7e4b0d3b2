from tests.studies.presets import change_presets  # noqa: F401
