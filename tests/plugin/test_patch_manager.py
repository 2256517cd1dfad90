import sys
from types import ModuleType

import pytest

from mindspeed_muon.plugin.patch_manager import PatchManager


@pytest.fixture
def modules(monkeypatch):
    host, user = ModuleType("some_host"), ModuleType("some_user")
    host.__path__ = []
    host.greet = user.greet = lambda: "hello"
    for name, module in {"some_host": host, "some_user": user, "some_host.new": None}.items():
        monkeypatch.setitem(sys.modules, name, module)
    del sys.modules["some_host.new"]
    return host, user


def loud_wrapper(original):
    return lambda: original() + "!"


def test_a_wrapper_reaches_imported_copies_and_is_applied_once(modules):
    manager = PatchManager()
    for _ in range(2):
        manager.register_patch("some_host.greet", loud_wrapper)
        manager.apply_patches()
    assert [module.greet() for module in modules] == ["hello!", "hello!"]


def test_a_missing_target_is_made_only_on_request(modules):
    manager = PatchManager()
    manager.register_patch("some_host.new.measure", len, create_dummy=True)
    manager.register_patch("some_host.gone", loud_wrapper)
    with pytest.raises(RuntimeError, match=r"cannot patch some_host\.gone"):
        manager.apply_patches()
    assert sys.modules["some_host.new"].measure is modules[0].new.measure is len
