"""The JSON Schema that gives editors completion."""

from typing import Any

from diffusion_rl.config.stage import Config


def json_schema() -> dict[str, Any]:
    schema = Config.model_json_schema()
    definitions = schema["$defs"]
    schema["properties"]["$schema"] = {"type": "string", "description": "For editors: where this schema is."}
    for name, definition in definitions.items():
        # A stage and the top level each hold part of a section, so only their merger has required keys.
        definition["required"] = ["name"] if name == "Stage" else []
    stage = definitions["Stage"]["properties"]
    for name in ("output_dir", "load"):
        del stage[name]
    for name in stage.keys() - {"name"}:
        # pydantic leaves out a description that the section's docstring repeats.
        stage[name] = _loosen(stage[name] | {"description": Config.model_fields[name].description}, {"type": "null"})
    train = definitions["TrainConfig"]["properties"]
    train["ema"] = _loosen(train["ema"], {"const": True})
    for name in ("lr_schedule", "optimizer"):
        train[name] = _loosen(train[name], {"type": "string"})
    for definition in definitions.values():
        if rewards := definition["properties"].get("rewards"):
            rewards["items"] = {"anyOf": [rewards["items"], {"type": "string"}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **_tidy(schema)}


def _loosen(schema: dict[str, Any], also: dict[str, Any]) -> dict[str, Any]:
    return {"description": schema.pop("description"), "anyOf": [schema, also]}


def _tidy(node: Any) -> Any:
    """Drop generated titles and whole-section defaults; a partial section may fit several members of a union."""
    if isinstance(node, list):
        return [_tidy(item) for item in node]
    if not isinstance(node, dict):
        return node
    return {
        "anyOf" if name == "oneOf" else name: _tidy(value)
        for name, value in node.items()
        if name not in ("title", "discriminator")
        and not (name == "default" and isinstance(value, dict))
        and (name, value) != ("required", [])
    }
