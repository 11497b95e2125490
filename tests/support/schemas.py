"""Hold what the commands write to the published schemas."""

import json
from pathlib import Path

import jsonschema

SCHEMAS = Path(__file__).parents[2] / "docs" / "schemas"


def closed(schema):
    """The published schemas allow later keys; today's output must have none that they leave out."""
    if isinstance(schema, list):
        return list(map(closed, schema))
    if not isinstance(schema, dict):
        return schema
    strict = {key: closed(value) for key, value in schema.items()}
    return strict | {"additionalProperties": False} if "required" in schema else strict


def validate(path, kind):
    jsonschema.validate(
        json.loads(Path(path).read_text()), closed(json.loads((SCHEMAS / f"{kind}.schema.json").read_text()))
    )
