"""Run the manual's tutorials, and keep the plots that they save.

python -m simulations.studies.tutorial_images [NAME ...]
"""

import re
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

DOCS = Path(__file__).parents[2] / "docs"


def main() -> None:
    for page in sorted((DOCS / "tutorials").glob("*.md")):
        if sys.argv[1:] and page.stem not in sys.argv[1:]:
            continue
        blocks = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
        with TemporaryDirectory() as folder:
            subprocess.run([sys.executable, "-c", "\n".join(blocks)], cwd=folder, check=True)
            for image in Path(folder).glob("*.png"):
                shutil.copy(image, DOCS / "images")


if __name__ == "__main__":
    main()
