"""The `skirmish` task: COMA's team combat."""
