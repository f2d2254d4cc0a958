"""The errors that tcc raises at its users. Each message says what went wrong, where, and what to do."""

_LOCATIONS_SHOWN = 3


class TccError(Exception):
    """The base of every error that tcc raises on purpose."""


class UnsupportedOpError(TccError):
    """The model uses operators that tcc lacks. `missing` maps each one to the places in the model that call it."""

    def __init__(self, missing: dict[str, list[str]]) -> None:
        # Pickling rebuilds an exception from its arguments, so they are the table and not the message.
        super().__init__(missing)
        self.missing = missing

    def __str__(self) -> str:
        count = len(self.missing)
        subject, pronoun = ("an operator", "it") if count == 1 else (f"{count} operators", "them")
        return "\n".join(
            [
                f"the model uses {subject} that tcc does not support:",
                *(f"  {operator}{_describe(places)}" for operator, places in sorted(self.missing.items())),
                f"Express {pronoun} with the operators that `tcc ops` lists, in the model or with tcc.define_operator, "
                "or compile the rest of the model alone.",
            ]
        )


def _describe(locations: list[str]) -> str:
    places = [place for place in dict.fromkeys(locations) if place]
    if not places:
        return ""
    hidden = len(places) - _LOCATIONS_SHOWN
    return f", at {'; '.join(places[:_LOCATIONS_SHOWN])}" + (f" and {hidden} more" if hidden > 0 else "")


class InvalidGraphError(TccError):
    """A graph breaks a rule of the IR, such as an operator's type rule."""


class IndexOutOfRangeError(TccError, IndexError):
    def __str__(self) -> str:
        return "an index is out of range.\nCheck the values of the inputs that the model uses as indices."


class DivisionByZeroError(TccError, ZeroDivisionError):
    def __str__(self) -> str:
        return "an integer was divided by zero.\nCheck the values of the inputs that the model divides by."
