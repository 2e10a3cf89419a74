"""Every module path and name of an earlier release that has since changed. Lockstep itself uses none.

An import hook resolves the old paths, and adds the old names to each module as it loads.
"""

import functools
import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def _table(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


# Old path = new path. Both give the same module object.
MODULES = {
    f"{old}.{name}": f"{new}.{name}"
    for old, new, names in [
        ("checkpointing", "checkpointing.format", "faults layout manifest planning reader"),
        ("checkpointing", "checkpointing.format", "tensor_files values"),
        ("checkpointing", "checkpointing.parts", "export_recipe live weights"),
        ("sequence", "parallel.sequence", "adapter causal_lm collectives eligibility"),
        ("sequence", "parallel.sequence", "functions group layers ulysses"),
    ]
    for name in names.split()
} | _table("""
    checkpointing.plain_names=checkpointing.parts.weights
    checkpointing.blocks=checkpointing.format.tensor_files  checkpointing.dtypes=checkpointing.format.manifest
    checkpointing.parts.kinds=checkpointing.parts  checkpointing.staging=checkpointing.writer
    checkpointing.threads=checkpointing.storage.folder  internals.dcp=internals.torch  ranks.team=ranks.communicator
    strategies.backends.zenflow=strategies.zenflow.backend  strategies.backends.zero3_units=strategies.backends.zero3
    strategies.backends.zenflow_engine=strategies.zenflow.engine  strategies.collectives=strategies.base
    strategies.backends.zenflow_optimizer=strategies.zenflow.optimizer  strategies.frameworks=strategies.base
    strategies.backends.zenflow_update=strategies.zenflow.update  strategies.job=strategies.training.state
    strategies.models.entry=strategies.training.router  strategies.models.order=strategies.models.hooks
    strategies.models.prepared=strategies.training.model  strategies.models.slots=strategies.models.parameters
    strategies.models.taps=strategies.models.hooks  strategies.models.working_copies=strategies.models.parameters
    strategies.optimizers.prepared=strategies.training.optimizer  strategies.roster=strategies.training.state
    strategies.scaler=strategies.training.update  strategies.update=strategies.training.update
""")

# New name = its old names, in each module that defines or imports it.
NAMES = _table("""
    AllGatherBucket=Gatherable  BackwardMode=Role  BatchSource=Source  CallOrderChecksum=Order  CheckJob=Job
    CheckReport=Report  CheckResult=Row  ChecksumBlock=Block  Communicator=Team  ComponentConfig=Block
    ComputeWeights=WorkingCopies  ConfigFile=Document  DeviceWindow=Hand
    DistributedStrategy=Collectives,FrameworkSupport  shard_of=piece_of
    EncodedState=Document  ExportMetadata=Recipe  FileInfo=Entry  ForkedRng=PrivateStream  ForwardRouter=Entry
    FsdpRoot=Caller  GradientHooks=GradientTaps  HostWindow=Draw  InitOps=Recipe  LoadPlan=Plan
    LocalCommunicator=SoloTeam  MicroBatchInfo=Turn  ModelPlan=Plan  OnBytes=Progress  OnProgress=Progress
    PASS_THROUGH=BYSTANDER  ParamGroup=Group  ParamInfo=Slot  ProcessGroupCommunicator=ProcessGroupTeam
    RNG_STATE=GENERATORS  RngStatePart=GeneratorsPart  RootState=Root  Sample=Row  ShardingUnit=Unit  Split=Division
    TaggerLayer=Block  TensorSpec=Source  TrainingState=Job,Roster  WriteItem=Slice  WriteResult=Report
    all_gather=join  all_reduce=add_up  all_to_all=redivide  capture_rng_state=capture_generators
    copy_tensor_hooks=copy_gradient_hooks  export_metadata=recipe_for  find_params=find_slots
    restore_rng_state=restore_generators  seed_rngs=seed_generators  tensor_hooks=gradient_hooks
""")

# The module that a name has left = where it is now.
RELOCATED = _table("""
    checkpointing.format.planning:Written=checkpointing.format.index:Written
    config.deepspeed_values:refuse_groups=overrides:do_nothing
    ranks.rendezvous:LOOPBACK_INTERFACE=ranks.network:LOOPBACK_INTERFACE
    strategies.current:current_strategy=strategies.registry:current_strategy
    strategies.models.guards:refuse_double_backward=strategies.models.hooks:refuse_double_backward
    strategies.optimizers.elementwise:TRIAL_SHAPE=strategies.optimizers.coupling:TRIAL_SHAPE
    strategies.optimizers.elementwise:require_elementwise=overrides:do_nothing
    strategies.training:Models=strategies.training.state:Models
    strategies.backends.zero:create_backend=strategies.accelerate:create_backend
    strategies.training:Training=strategies.base:DistributedStrategy
""")

# Class = the old and new names of its members and of their keyword arguments.
MEMBERS = {
    "Backend": "team=comm",
    "CheckpointHandle": "team=comm",
    "Engine": "team=plan.comm taps=grad_hooks",
    "ModelPlan": "team=comm slots=params",
    "ParamInfo": "arrive=materialize vacate=set_aside deliver=fill_shard",
    "PreparedModel": "slots=params",
    "ShardingUnit": "slots=params",
    "DistributedStrategy": "team=_training.comm",
}
KEYWORDS = _table("team=comm slots=params role=mode")


def install() -> None:
    sys.meta_path.insert(0, _Finder)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != "lockstep":
            return None
        if inner in MODULES:
            return ModuleSpec(name, _Moved())
        spec = PathFinder.find_spec(name, path)
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


class _Moved(Loader):
    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = _import(MODULES[module.__name__.removeprefix("lockstep.")])


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        names = vars(module)
        for name, value in list(names.items()):
            for old in NAMES[name].split(",") if name in NAMES else ():
                names.setdefault(old, value)
            if isinstance(value, type) and value.__module__ == self.name:
                for old, new in _table(MEMBERS.get(name, "")).items():
                    setattr(value, old, _forward(new))
                if name in ADAPTERS:
                    ADAPTERS[name](value, names)
        names["__getattr__"] = functools.partial(_find_relocated, self.name)


def _import(path: str) -> ModuleType:
    return importlib.import_module(f"lockstep.{path}")


def _find_relocated(module: str, name: str) -> Any:
    inner = module.removeprefix("lockstep.")
    if f"{inner}.{name}" in MODULES:
        return _import(f"{inner}.{name}")
    if f"{inner}:{name}" not in RELOCATED:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    path, _, new = RELOCATED[f"{inner}:{name}"].partition(":")
    return getattr(_import(path), new)


def _forward(path: str) -> property:
    *owners, name = path.split(".")
    return property(
        lambda self: getattr(functools.reduce(getattr, owners, self), name),
        lambda self, value: setattr(self, name, value),
    )


def _take_old_keywords(kind: type, *methods: str) -> None:
    def accepting(method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            renamed = {KEYWORDS[key]: kwargs.pop(key) for key in kwargs.keys() & KEYWORDS}
            return method(*args, **kwargs | renamed)

        return call

    for name in methods:
        setattr(kind, name, accepting(getattr(kind, name)))


def _adapt_strategy(kind: Any, names: dict[str, Any]) -> None:
    """`create_groups` and `create_data_context` answered what the mesh now does. An override still decides."""

    def create_mesh(self: Any, comm: Any) -> Any:
        mesh = self._parallel_mesh = names["ParallelMesh"].from_config(comm, self.config)
        mesh.data.group, mesh.sequence.group = self.create_groups(comm)
        mesh.data.rank = self.create_data_context(comm).rank
        return mesh

    def on_subclass(subclass: Any) -> None:
        if vars(subclass).keys() & {"create_groups", "create_data_context"}:
            subclass.create_mesh = create_mesh

    kind.create_groups = lambda self, team: (self.data_parallel_group(), self.sequence_parallel_group())
    kind.create_data_context = lambda self, team: names["DataContext"](self._parallel_mesh, self.config)
    kind.__init_subclass__ = classmethod(on_subclass)
    _take_old_keywords(kind, "create_backend")


def _adapt_data_context(kind: Any, names: dict[str, Any]) -> None:
    """One that is built from `team`, `rank` and `size` is only read by the `create_mesh` above."""
    init = kind.__init__
    kind.__init__ = lambda self, *args, **old: self.__dict__.update(old) if old else init(self, *args)


def _adapt_replicated_engine(kind: Any, names: dict[str, Any]) -> None:
    """`reduce` averaged, so a subclass that overrides it still has its gradients taken as an average."""

    def average_gradients(parameters: list[Any], team: Any) -> None:
        names["all_reduce_gradients"](parameters, team)
        for parameter in parameters:
            parameter.grad.div_(team.size)

    def on_subclass(subclass: Any) -> None:
        if "reduce" in vars(subclass):
            subclass.all_reduce = lambda self: self.reduce()
            subclass.gradient_divisor = names["Engine"].gradient_divisor

    names["average_gradients"] = average_gradients
    names["whole_shard"] = lambda slot, team: slot.as_replica(
        importlib.import_module("lockstep.ranks.mesh").ParallelMesh(team)
    )
    kind.reduce = lambda self: average_gradients(self.grad_hooks.leaves, self.team)
    kind.__init_subclass__ = classmethod(on_subclass)


ADAPTERS: dict[str, Callable[[Any, dict[str, Any]], None]] = {
    "Backend": lambda kind, _: _take_old_keywords(kind, "__init__"),
    "DataContext": _adapt_data_context,
    "DistributedStrategy": _adapt_strategy,
    "ModelPlan": lambda kind, _: _take_old_keywords(kind, "__init__"),
    "ParamInfo": lambda kind, _: _take_old_keywords(kind, "materialize", "fill_shard"),
    "ReplicatedEngine": _adapt_replicated_engine,
}
