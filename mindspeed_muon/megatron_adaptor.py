"""Import this at the top of a training script to give it `--optimizer muon`.

It joins MindSpeed where MindSpeed can be imported, and patches plain Megatron otherwise.
"""

from mindspeed_muon.plugin.install import install

install()
