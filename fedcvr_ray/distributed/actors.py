"""Workers as Ray actors, each inside its driver's placement group."""

import gc
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from fedcvr_ray.distributed.channels import Message, SocketChannel, SocketReply, serve_on_socket
from fedcvr_ray.distributed.environment import collect_garbage_seldom, restore_home

SECONDS_BETWEEN_POLLS = 0.0005


@ray.remote(num_cpus=0)
class WorkerActor:
    """Holds one worker. Its cores are reserved by the driver's placement group."""

    def __init__(self, create: Callable[[], object]) -> None:
        restore_home()
        gc.disable()  # Imports make many objects and no garbage.
        self.worker = create()
        collect_garbage_seldom()

    def call(self, message: Message, *shared: Any) -> Message:
        return self._answer(Message.whole, message, *shared)

    def _answer(self, pack: Callable[[Any], Message], message: Message, *shared: Any) -> Message:
        try:
            method, args = message.value()
            return pack(getattr(self.worker, method)(*args, *shared))
        except Exception as error:  # A socket carries only values.
            return pack(RuntimeError(f"{type(error).__name__}: {error}"))

    def offer_socket(self, drivers_node: str) -> str | None:
        same_node = drivers_node == ray.get_runtime_context().get_node_id()
        return serve_on_socket(partial(self._answer, Message.for_socket)) if same_node else None


@dataclass(eq=False)
class ActorFuture:
    reply: "SocketReply | ray.ObjectRef[Message]"

    def result(self) -> Any:
        reply = self.reply
        value = (reply.wait() if isinstance(reply, SocketReply) else ray.get(reply)).value()
        if isinstance(value, Exception):
            raise value
        return value


class ActorPool:
    """A driver's actors. They outlive its trials, and die with it."""

    def __init__(self, cores: int, most_actors: int) -> None:
        self.cores, self.most_actors = cores, most_actors
        self.actors: dict[str, Any] = {}
        self.channels: dict[str, SocketChannel] = {}

    def start(self, classes: Mapping[str, Callable[[], object]]) -> None:
        if len(self.actors.keys() | classes.keys()) > self.most_actors:
            self.stop(self.actors.keys() - classes.keys())
        group, offers = ray.util.get_current_placement_group(), {}
        assert group is not None
        node = ray.get_runtime_context().get_node_id()
        for position, (name, create) in enumerate(classes.items()):
            if name not in self.actors:
                # The busiest come first, so each gets a bundle, and maybe a node, of its own.
                bundle = PlacementGroupSchedulingStrategy(group, position % self.cores)
                self.actors[name] = WorkerActor.options(scheduling_strategy=bundle).remote(create)  # type: ignore[attr-defined]
                offers[name] = self.actors[name].offer_socket.remote(node)
        for name, offer in offers.items():
            if address := ray.get(offer):
                self.channels[name] = SocketChannel(address)

    def stop(self, names: Iterable[str]) -> None:
        for name in list(names):
            ray.kill(self.actors.pop(name))
            self.channels.pop(name, None)

    def submit(self, worker: str, method: str, args: tuple[Any, ...]) -> ActorFuture:
        # Ray resolves references to the object store only among a call's own arguments.
        shared = [arg for arg in args if isinstance(arg, ray.ObjectRef)]
        call = method, args[: len(args) - len(shared)]
        if worker in self.channels and not shared:
            return ActorFuture(self.channels[worker].send(Message.for_socket(call)))
        return ActorFuture(self.actors[worker].call.remote(Message.whole(call), *shared))

    def first_done(self, futures: Sequence[ActorFuture]) -> ActorFuture:
        by_reply: dict[Any, ActorFuture] = {future.reply: future for future in futures}
        on_sockets = [reply for reply in by_reply if isinstance(reply, SocketReply)]
        through_ray = [reply for reply in by_reply if not isinstance(reply, SocketReply)]
        channels: dict[Any, SocketChannel] = {r.channel.connection: r.channel for r in on_sockets}
        while True:
            ready: list[Any] = [reply for reply in on_sockets if reply.message]
            if through_ray and not ready:
                ready = ray.wait(through_ray, timeout=0 if on_sockets else None)[0]
            if ready:
                return by_reply[ready[0]]
            for connection in wait(channels, SECONDS_BETWEEN_POLLS if through_ray else None):
                channels[connection].receive()
