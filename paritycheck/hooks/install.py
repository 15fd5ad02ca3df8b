"""Put a process's capture together, once torch is there: a sink, the models, and the observers that write to it."""

from paritycheck.hooks.boot.imports import ImportWatcher
from paritycheck.hooks.boot.settings import Settings
from paritycheck.hooks.capture import exits
from paritycheck.hooks.capture.current import activate
from paritycheck.hooks.capture.patches import Patches
from paritycheck.hooks.capture.sink import Sink
from paritycheck.hooks.engines.registry import engines_for
from paritycheck.hooks.frameworks.taps import Taps
from paritycheck.hooks.loss.watch import LossWatch
from paritycheck.hooks.model.registry import Models
from paritycheck.hooks.model.updates import Updates
from paritycheck.hooks.recorder import compiled, discovery, ranks
from paritycheck.hooks.recorder.call import Context
from paritycheck.hooks.recorder.calls import Calls


def start(settings: Settings, discover: bool, imports: ImportWatcher | None = None) -> Calls:
    """Begin this process's capture. Without `discover`, it records only the models given to the result's `watch`."""
    sink, patches = Sink(settings), Patches(imports or ImportWatcher())
    sink.on_close.enter_context(patches.undo)
    activate(sink)
    sink.open_folder()
    exits.install(sink, patches)
    ranks.install(patches)
    compiled.install(patches)
    models = Models(engines_for(patches))
    for engine in models.engines:
        engine.install()
    updates = Updates(sink, models)
    updates.install(patches)
    loss = LossWatch(sink, models, updates) if settings.loss else None
    if loss:
        loss.install(patches)
    calls = Calls(Context(sink, models, Taps(sink, patches, models.engines), loss), patches, updates)
    calls.install()
    if discover:
        discovery.install(calls)
    return calls
