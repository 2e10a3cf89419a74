"""The scan by which test_internals.py finds private names."""

from tests.internals.private_names import foreign_names


def test_the_scan_tells_another_librarys_names_from_the_packages_own():
    sources = {
        "base.py": "class Base:\n    def _own(self): self._kept = 1",
        "user.py": """
from torch._imported import name
class User(Base):
    def run(self, other):
        self._own(), self._kept, self._inherited, other._read, getattr(other, "_by_name"), other._replace()
""",
        "internals/library.py": 'NAMES = ["_in_a_string"]',
    }
    assert foreign_names(sources) == {
        "base.py": set(),
        "user.py": {"_imported", "_inherited", "_read", "_by_name"},
        "internals/library.py": {"_in_a_string"},
    }
