# Sourced by quickstart.sh and test.sh. Makes a virtual environment in the checkout and activates it.
# PYTHON picks the interpreter (default python3), and VENV the place (default .venv).
cd "$(dirname "${BASH_SOURCE[0]}")/.."
python=${PYTHON:-python3}
venv=${VENV:-.venv}

"$python" -c 'import sys; sys.version_info >= (3, 10) or sys.exit("Python 3.10 or later is needed; set PYTHON")'
if [ ! -e "$venv/bin/activate" ]; then
  "$python" -m venv "$venv"
  # Borrow the torch that is there, wherever it is: it may be a vendor's build that pip cannot replace.
  "$python" - > "$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')/host-torch.pth" <<'PYTHON'
import importlib.util, pathlib
if spec := importlib.util.find_spec("torch"):
    print(f"import site; site.addsitedir({str(pathlib.Path(spec.origin).parents[1])!r})")
PYTHON
fi
source "$venv/bin/activate"

has() { python -c "import importlib.metadata as m; m.version('$1')" 2> /dev/null; }
install() { python -m pip install --quiet --disable-pip-version-check --no-warn-conflicts "$@"; }

has torch || { echo "Installing torch 2.13.0"; install torch==2.13.0; }
# megatron-core declares some 70 packages, of which it needs these three here.
has megatron-core || install --no-deps megatron-core==0.12.1
install numpy packaging psutil
[ -x "$venv/bin/mindspeed-muon" ] || install --editable .
