"""Tests a constraint with no model: is it enforced, does it say what was meant, and what does it admit?"""

from structgen_grammars.check.instances import Rejection, find_rejection
from structgen_grammars.check.outputs import FuzzResult, fuzz
from structgen_grammars.check.report import SchemaReport, check_constraint, check_schema

__all__ = ["FuzzResult", "Rejection", "SchemaReport", "check_constraint", "check_schema", "find_rejection", "fuzz"]
