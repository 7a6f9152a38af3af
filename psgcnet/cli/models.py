"""psgcnet models"""

import json

from psgcnet.console import JsonOption


def models(as_json: JsonOption = False) -> None:
    """List the bundled models, with their classes, scale, test error and terms.

    Example: psgcnet models --json
    """
    from psgcnet.runtime.catalog import list_bundled_models

    records = list_bundled_models()
    if as_json:
        print(json.dumps(records, indent=2))
        return
    for record in records:
        scale = f"{record['scale']:g}"
        if record["ground_resolution"]:
            scale += f", at {record['ground_resolution']:.2g} m per pixel"
        print(f"{record['name']}: {record['description']}")
        print(f"  classes   {', '.join(record['classes'])}")
        print(f"  scale     {scale}")
        print(f"  test MAE  {record['test_mae']} on {record['test_set']}")
        print(f"  terms     {record['terms']}")
