import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.+)"', (ROOT / "mindspeed_muon" / "__init__.py").read_text())[0]
# megatron-core imports these without declaring them. Only its releases for Python 3.12 import the last two, and a CPU
# build of torch brings no Triton.
UNDECLARED = [
    "numpy",
    "psutil",
    "pyyaml; python_version >= '3.12'",
    "triton; python_version >= '3.12' and sys_platform == 'linux'",
]

setup(
    name="mindspeed-muon",
    version=VERSION,
    description="The Muon optimizer for Megatron-LM and MindSpeed",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["mindspeed_muon*"]),
    package_data={"mindspeed_muon": ["py.typed"]},
    install_requires=["torch"],  # with no bound, so that pip never replaces a cluster's; core/__init__.py checks it
    extras_require={"megatron": ["megatron-core>=0.12.1,<0.22", *UNDECLARED], "plot": ["matplotlib"]},
    entry_points={"console_scripts": ["mindspeed-muon = mindspeed_muon.cli:main"]},
)
