# Every default of auditbot. A file given to --config is merged over this one:
# mappings merge key by key, and a list or a single value replaces the default.

library: kornia # what to audit: the import name of a library built on torch
device: auto # a name under `devices`, or auto: the first of them that is present

sweep:
  timeout_s: 60 # for one case
  seeds: 3 # runs of each case that draws random numbers, on each device
  hang_ratio: 10 # a timeout is a hang once the device had this many times the CPU's time; tenfold at a large shape
  confirm_share: 0.2 # the part of --budget that is kept for confirming findings
  skip_repeats: true # skip a setting where a call's trace shows that its outcome cannot differ

workers:
  count: 0 # processes at a time; 0 is one a core, as far as memory allows
  recycle_after: 2000 # cases; MPS keeps a compiled graph for every shape that it has seen
  start_timeout_s: 180 # to import torch and the library, and pass a test calculation
  pass_variables: [] # more environment variables for workers; they get few, and no token
  # A folder of weights that were downloaded before, such as ~/.cache/torch/hub/checkpoints.
  # A model whose file is not there runs with random weights. Nothing is ever downloaded.
  weights: null

# In the order that `auto` tries them.
#   backend:   the class that drives the device
#   memory_gb: a worker that grows past this is killed, and its case is unknown
#   work_gb:   a shape is left out when one call would write more tensor data than this, or
#              do as much arithmetic
#   variables: set for its workers, before torch loads
#   max_workers:  unless workers.count says otherwise, and always when confirming; 0 is no limit
#   memory_share: of the machine's memory, for all workers together, if that is less than memory_gb each
devices:
  mps:
    backend: auditbot.devices.mps:Mps
    max_workers: 1 # two processes on this GPU can fail each other's work
    memory_gb: 6 # with the GPU's buffers
    memory_share: 0.6
    work_gb: 16
    variables: {} # torch's two watermarks follow from the memory limit, unless they are set here
  cuda:
    backend: auditbot.devices.cuda:Cuda
    memory_gb: 8
    work_gb: 16
    variables: {}
  emulated-mps:
    backend: auditbot.devices.emulated.device:EmulatedMps
    memory_gb: 1.75
    work_gb: 1.5
    variables: {}

catalog:
  max_guesses: 24 # calls guessed from one signature before giving up
  work_gb: 0.5 # for one call at its own size, and for all guesses of one op; large models do not fit
  max_variants: 8 # more calls of one op, with optional and tensor-valued arguments
  cache: true # keep each op's calls for later commands, in auditbot/calls under XDG_CACHE_HOME or ~/.cache

values:
  # A result is wrong when its distance from the float64 reference is both:
  error_factor: 100 # this many times the CPU's own, also with noise on the inputs
  min_error: 0.001 # this share of the reference's largest value
  min_wrong_share: 0.01 # in this share of an output; fewer are values that sat on a threshold
  input_noise: 1.0e-6 # relative; a few float32 roundings

launch_bound:
  growth_factor: 3 # launches or syncs grow this many times from the smallest shape...
  growth_listed: 7 # ...and by at least this many: a line in the tracker
  growth_min: 100 # by this many: an issue on the emulator, if its estimate reaches timing.min_lost_ms
  tiny_elements: 64 # a kernel call is tiny when none of its tensors is larger
  tiny_calls: 150 # this many tiny calls and syncs in one call get a line in the tracker,
  # if it also makes half as many launches and syncs;
  decisive_ratio: 3 # and an issue only if the op is this much slower than the CPU, or slower at every shape
  spare_syncs: 2 # a function that could do without this many, by selecting or reading once, gets a line

timing:
  slow_ratio: 1.4 # the device loses when it takes this many times the CPU's time
  fast_ratio: 0.7 # between the two ratios, more samples are taken
  min_samples: 3 # on each device
  max_samples: 30
  max_s: 0.5 # sampling one case stops after this, once it has min_samples
  warm_ms: 30 # of device work before each block of samples, since an idle GPU slows its clock
  min_slow_ms: 1 # a call that is shorter, net of its syncs, is never a slow path
  min_lost_ms: 3 # an issue needs this loss to the CPU, net of the launch floor; or a rewrite that saves it
  drift_ratio: 1.5 # the run gets a note if the launch cost changes this much while it is timing
  # For the CPU's side. 0 is torch's default, which is what users get. With another number, builds
  # of torch that use MKL can hang in a batch of large solves, and that case is then unknown.
  cpu_threads: 0

explain:
  costliest: 5 # at each shape, this many of the slowest ops are attributed although they beat the CPU
  top_kernels: 3 # a loss is a slow path, and not launch-bound, when this many library lines...
  kernel_share: 0.5 # ...hold this share of the time
  min_kernel_ms: 0.2 # in calls this long; timing a call by itself adds tens of microseconds
  copy_factor: 4 # a kernel is slow for torch only at this many times a copy of as many bytes
  waste_factor: 16 # a tensor that is reduced is waste at this many times the op's inputs and outputs...
  min_waste_mb: 4 # ...and this size
  min_gain: 1.2 # a rewrite is shown if it is this much faster on some device
  issue_gain: 2 # a rewrite that is this much faster makes an issue of a tracker line
  patch_tries: 12 # for one finding, counting each step by which a patch grows; 0 offers no patches
  patch_ops: 60 # a patch is verified on every op that reaches it, and not offered if there are more
  alternative_arguments: [engine, backend, algorithm, implementation, method, solver] # whose choices are tried
  patterns: # rewrites to try; see docs/rewrites.md, and auditbot/rewrites/patterns.py to add one
    - auditbot.rewrites.patterns:flatten_then_reduce
    - auditbot.rewrites.patterns:pool_windows
    - auditbot.rewrites.patterns:contract
    - auditbot.rewrites.patterns:contract_before_gathering
    - auditbot.rewrites.patterns:round_trip

replay:
  # What recording leaves out for these limits is counted in run.json.
  max_signatures: 300000 # bounds the memory of recording, and of the replay
  max_call_mb: 16 # of the storages of one call
  max_disk_mb: 2048 # of all recorded values
  stall_s: 600 # the suite is stopped when no test ends for this long
  varied_calls: 6 # of each overload, that are also replayed in other layouts and sizes
  slow_ratio: 3 # a kernel is slow at this many times the CPU's time, net of the launch cost

# The limits of --calls-from. A note says what they cut.
recording:
  calls_an_op: 16 # that differ in their options or ranks. Of those, a few that reach other code are kept
  max_s: 1800 # for all suites and scripts together
  test_s: 60 # a test that takes longer is left out, and the suite goes on
  memory_gb: 6 # likewise
  disk_mb: 256 # of calls and printed output

# Findings to live with: listed in the tracker with the reason, never filed, and no cause for exit 1.
#   - { finding: 2f1c08deee7569ed, reason: the loop is deliberate }
#   - { op: "*.find_fundamental", kind: missing-op, torch: "<2.14", reason: documented }
accepted: []

filing:
  predicted: false # also file the emulated device's findings
  nightly: false # also file the findings that only a nightly of torch shows
  # The kinds that get issues. The others are only listed in the tracker.
  kinds: [device-placement, unsupported-dtype, missing-op, wrong-result, crash, slow-path, launch-bound, inefficient]
  max_new: 3 # issues created in one run
  max_open: 10 # the bot's open issues, trackers aside
  max_writes: 50 # writes to GitHub in one run
  recent_issues: 5 # a kind is held when most of this many of its newest issues were withdrawn; 0 is never
  close_after: 3 # passing sweeps in a row, in every lane that saw the finding; four times as many if it is flaky
  lane_days: 60 # a lane, such as kornia/mps/nightly, that is not swept for this long stops counting
  tracker_rows: 200 # findings without an issue whose state a tracker keeps
  noise_ratio: 1.5 # a figure must change by this factor before an issue is refreshed
  broken_min_ops: 100 # the runner is broken when, of at least this many ops...
  broken_share: 0.5 # ...more than this share fail with one error
  labels: [auditbot] # for every issue that the bot creates
  templates: null # a folder whose templates replace the shipped ones by name

github:
  logins: ["github-actions[bot]"] # the accounts that the bot writes as, and whose markers it trusts
  timeout_s: 30 # for one request
  write_pause_s: 1 # between writes, as GitHub asks; searches are 2.5 times as far apart
  max_wait_s: 120 # for a rate limit to lift; a longer wait ends the run
  wait_budget_s: 360 # for all such waits of one run together
  max_searches: 60 # in one run; the findings that are left go first in the next
  torch_repository: pytorch/pytorch # read for duplicates, never written
  torch_labels: { mps: "module: mps", cuda: "module: cuda" } # by device

# What is specific to a library. Each entry is merged over `default`.
libraries:
  default:
    repository: null # OWNER/NAME, searched for duplicates
    skip: {} # pattern of dotted names: why those ops are left out
    calls_from: [] # pytest files or folders, or scripts, as --calls-from; from the working directory
    # A fault that the CPU has too merits an issue only in these settings. Others are only listed.
    supports: [autocast, strided, channels_last]
    # Patterns of `module:function`, in any letter case, for helpers that only check their
    # arguments. They are never blamed.
    checks: ["*[:._]check", "*[:._]check_*", "*[:._]validate", "*[:._]validate_*", "*[:._]assert_*"]
    probability_arguments: [p] # constructor arguments that are tried at 1 and at 0.5
    # Methods that also put a module on a device, each with its arguments. A module that has
    # one, and no parameters, is also tried where it was built, with only its inputs moved.
    placement_methods: {}
    arguments: {} # parameter name: expressions to try for it; see docs/catalog.md
    recipes: {} # dotted name: calls of it; see docs/catalog.md
    # An op's name: the class that does its work. An issue that names the class is about the op.
    # * is the part that they share, and the longest pattern that fits counts.
    helper_names: {}
  kornia:
    repository: kornia/kornia
    supports: [float16, bfloat16, autocast, backward, strided, channels_last]
    skip:
      "kornia.core.check.*": a checking helper
      "kornia.io.*": reads or writes files
      "kornia.onnx.*": runs in ONNX Runtime, not in torch
      "kornia.to_*": converts the library to another framework
      "kornia.transpiler.*": converts the library to another framework
    checks: ["kornia.core.check:*", "*[:._]check", "*[:._]check_*", "*[:._]validate_*"]
    placement_methods:
      set_rng_device_and_dtype: torch.device(device), torch.float32
    helper_names: { "Random*": "*Generator", "Random*3D": "*Generator3D" }
