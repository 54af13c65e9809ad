"""Coverage-guided fuzzing of the parsers. Needs `pip install atheris`.

python -m tests.formats.fuzz CORPUS_FOLDER -max_total_time=300 -timeout=20

Put what it finds in tests/data/fuzzed.
"""

import sys
import warnings

import atheris

with atheris.instrument_imports(include=["inspector"]):
    from tests.formats.exercise import exercise

warnings.simplefilter("ignore")
atheris.Setup(sys.argv, exercise)
atheris.Fuzz()
