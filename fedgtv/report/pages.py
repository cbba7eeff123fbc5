"""Templates that escape all text, and plots as images inside the page."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib import style
from matplotlib.figure import Figure

from fedgtv.errors import FedGTVWarning
from fedgtv.report import wording
from fedgtv.report.drawing import NothingToPlot

PANEL = (5.2, 3.6)  # inches
# Text stays text: in SVG the browser has fonts for every script, and journals refuse Type 3 fonts in PDF.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "fedgtv", "pdf.fonttype": 42, "savefig.dpi": 150}

_templates = Environment(
    loader=PackageLoader("fedgtv.report"),
    autoescape=True,
    undefined=StrictUndefined,
)
_templates.filters |= {name: getattr(wording, name) for name in ("number", "size", "counted", "method_name")}
_templates.globals["METHODS"] = wording.METHODS


@dataclass(frozen=True)
class Picture:
    """An image as a data address, or the reason why there is none."""

    source: str = ""
    reason: str = ""
    pdf: bytes = b""


def render(template: str, **content: Any) -> str:
    return _templates.get_template(template).render(content)


@contextmanager
def house_style() -> Iterator[None]:
    """The same look whatever the user's matplotlib settings, which could even send names through TeX."""
    with style.context(["default", STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def picture(
    draw: Callable[[Figure], object], size: tuple[float, float] = PANEL, pdf: bool = False
) -> Picture:
    image, document = io.BytesIO(), io.BytesIO()
    try:
        with house_style():
            figure = Figure(size, layout="constrained")
            draw(figure)
            figure.savefig(image, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
            if pdf:
                figure.set_layout_engine("none")  # it is laid out already
                figure.savefig(document, format="pdf", metadata={"CreationDate": None})
    except NothingToPlot as reason:
        return Picture(reason=str(reason))
    except Exception as error:  # a plot is not worth the results that are saved after it
        problem = f"A plot of the report could not be drawn ({type(error).__name__}: {error})."
        warnings.warn(problem, FedGTVWarning, stacklevel=2)
        return Picture(reason=problem)
    source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"
    return Picture(source, pdf=document.getvalue())
