"""What a notebook asks of a tensor or a result."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

if TYPE_CHECKING:
    import pandas


class Presenter(Protocol):
    def html(self, shown: Any) -> str: ...

    def frame(self, shown: Any, table: str | None) -> "pandas.DataFrame": ...


class Displayed:
    """Results lie below the code that draws them, so the package hands that in, once, as it is imported."""

    presenter: ClassVar[Callable[[], Presenter]]

    def _repr_html_(self) -> str:
        return Displayed.presenter().html(self)

    def to_pandas(self, table: str | None = None) -> "pandas.DataFrame":
        """Its main table as a tidy frame, or another by its name, such as "findings"."""
        return Displayed.presenter().frame(self, table)
