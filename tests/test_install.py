import sys
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement

from tests.support import transformers5

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib  # pytest brings it


def versions_that_the_verify_extra_would_change():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    wanted = map(Requirement, [*project["dependencies"], *project["optional-dependencies"]["verify"]])
    wanted = [each for each in wanted if each.marker is None or each.marker.evaluate()]
    return [
        f"{each.name} {version(each.name)}" for each in wanted if version(each.name) not in each.specifier
    ]


def test_the_verify_extra_changes_no_version_beside_transformers_4_or_5():
    assert version("transformers").startswith("4.57.")
    assert versions_that_the_verify_extra_would_change() == []
    assert transformers5.call(version, "transformers").startswith("5.")
    assert transformers5.call(versions_that_the_verify_extra_would_change) == []
