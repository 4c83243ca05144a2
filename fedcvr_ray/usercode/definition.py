"""A user's model or strategy, in a form that reaches workers which cannot see the user's files."""

import ast
import copy
import hashlib
import inspect
import linecache
import sys
import tokenize
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from fedcvr_ray.errors import FedCVRError, InputError, suggestion
from fedcvr_ray.usercode.fingerprint import fingerprint, is_users


def is_factory(given: Any) -> bool:
    """Whether calling it builds the model or strategy; otherwise it is one already."""
    return inspect.isclass(given) or inspect.isroutine(given) or isinstance(given, partial)


def definition_of(given: Any) -> Any:
    """The class or function behind a factory or an instance."""
    if isinstance(given, partial):
        return definition_of(given.func)
    return getattr(given, "__func__", given) if is_factory(given) else type(given)


def takes_features(factory: Any) -> bool:
    """A first parameter with a default, such as `hidden=32`, is not the number of features."""
    for first in inspect.signature(factory).parameters.values():
        positional = first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
        return (
            positional
            and (first.default is first.empty or first.name.endswith("features"))
            and first.name != "outputs"
        )
    return False


def takes_outputs(factory: Any) -> bool:
    """Whether it asks for the number of logits that a row needs."""
    return "outputs" in inspect.signature(factory).parameters


def model_parameters(factory: Any) -> dict[str, Any]:
    """The constructor's parameters that can be settings, with their defaults."""
    parameters = list(inspect.signature(factory).parameters.values())[takes_features(factory) :]
    return {
        each.name: each.default
        for each in parameters
        if isinstance(each.default, int | float | str)
        and each.kind is not each.POSITIONAL_ONLY
        and each.name != "outputs"
    }


class UserCodeError(InputError):
    """An exception in a user's code, reduced to the line of theirs that raised it."""


@dataclass(frozen=True)
class UserCode:
    """A class or function: a file's source, or an object serialised for the trip through Ray."""

    label: str
    digest: str
    name: str
    filename: str
    content: str | bytes = field(repr=False)
    arguments: tuple[tuple[str, Any], ...] = ()
    """Keywords that `load` binds."""

    def with_arguments(self, arguments: Mapping[str, Any]) -> "UserCode":
        return replace(self, arguments=tuple(arguments.items()))

    @classmethod
    def from_reference(cls, reference: str) -> "UserCode":
        """Reads `folder/file.py:Name`."""
        location, _, name = reference.rpartition(":")
        path = Path(location)
        try:
            with tokenize.open(path) as file:
                source = file.read()
            _refuse_sibling_imports(path, ast.parse(source, path.name))
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}. Give the file as file.py:Name.") from None
        except (SyntaxError, UnicodeDecodeError) as error:
            raise UserCodeError(f"{path}: not valid Python: {error}. Mend that line.") from None
        digest = hashlib.sha256(f"{name}\n{source}".encode()).hexdigest()
        return cls(f"{path.name}:{name}", digest, name, path.name, source)

    @classmethod
    def from_object(cls, given: Any) -> "UserCode":
        """Takes a class, a function, or an instance that `load()` then makes copies of."""
        import cloudpickle

        definition = definition_of(given)
        module = sys.modules.get(definition.__module__)
        by_value = module is not None and is_users(definition)
        if by_value:
            cloudpickle.register_pickle_by_value(module)
        try:
            content = cloudpickle.dumps(given if is_factory(given) else _Copier(given))
        except Exception as error:
            raise InputError(
                f"{definition.__name__} cannot be sent to workers: {error}. "
                "Put it in a file and give it as file.py:Name."
            ) from None
        finally:
            if by_value:
                cloudpickle.unregister_pickle_by_value(module)
        functions = [definition, *vars(definition).values()]
        files = [each.__code__.co_filename for each in functions if inspect.isfunction(each)]
        filename = next((name for name in files if name != "<string>"), "")
        name = definition.__name__
        return cls(name, fingerprint(given), name, filename, content)

    def load(self) -> Any:
        """The class or function. A file runs once in each process."""
        key = f"fedcvr_user_{self.digest[:16]}"
        if key not in sys.modules:
            module = sys.modules[key] = ModuleType(key)
            try:
                with self.user_errors():
                    self._define_in(module)
            except UserCodeError:
                del sys.modules[key]
                raise
        defined = vars(sys.modules[key])
        if not callable(defined.get(self.name)):
            raise InputError(
                f"{self.filename} defines no class or function called {self.name}."
                f"{suggestion(self.name, defined)} Give it as file.py:Name."
            )
        found = defined[self.name]
        return partial(found, **dict(self.arguments)) if self.arguments else found

    def _define_in(self, module: ModuleType) -> None:
        if isinstance(self.content, str):
            exec(compile(self.content, self.filename, "exec"), vars(module))
        else:
            import cloudpickle

            setattr(module, self.name, cloudpickle.loads(self.content))

    @contextmanager
    def user_errors(self) -> Iterator[None]:
        """Turns an exception into one message that shows the user's own line."""
        try:
            yield
        except FedCVRError:
            raise
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            lines = [frame.lineno or 0 for frame in frames if frame.filename == self.filename]
            place = self.label
            if lines:
                place = f"{Path(self.filename).name}, line {lines[-1]}: `{self._line(lines[-1])}`"
            raise UserCodeError(f"{place}: {type(error).__name__}: {error}") from None

    def _line(self, number: int) -> str:
        if isinstance(self.content, str):
            return self.content.split("\n")[number - 1].strip()
        return linecache.getline(self.filename, number).strip()


@dataclass(frozen=True)
class _Copier:
    original: Any

    def __call__(self) -> Any:
        return copy.deepcopy(self.original)


def _refuse_sibling_imports(path: Path, tree: ast.Module) -> None:
    """A neighbouring file would neither reach the workers nor count towards the run's id."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [node.module or ""]
        else:
            continue
        for top in {module.partition(".")[0] for module in modules} - {"fedcvr_ray", path.stem}:
            if (path.parent / f"{top}.py").exists() or (path.parent / top / "__init__.py").exists():
                raise InputError(
                    f"{path}, line {node.lineno}: it imports {top} from its own folder, but only "
                    "this one file is sent to the workers. Move what it needs into this file."
                )
