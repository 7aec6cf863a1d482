"""The text form of a row id. `initialIds` and `fixedIds` are saved and matched in this form."""


def format_id(row_id: object) -> str:
    """Return `row_id`, of any type, as text. A float without a fraction equals the integer."""
    text = str(row_id)
    return text.removesuffix(".0") if isinstance(row_id, float) else text
