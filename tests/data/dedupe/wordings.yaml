# Invented reports, each beside one finding. Model-written and model-labelled.
# `same` is true for the same problem, false for another, and `held` where only a person can tell.

findings:
  sobel-device: &placement
    kind: device-placement
    owner: library
    device: mps
    subjects: [kornia.filters.sobel, kornia.filters.Sobel]
    location: kornia/filters/sobel.py:spatial_gradient
    error: "RuntimeError: Input type (MPSFloatType) and weight type (torch.FloatTensor) should be the same"
  fisheye-device:
    <<: *placement
    device: cuda
    subjects: [kornia.augmentation.RandomFisheye]
    location: kornia/augmentation/_2d/geometric/fisheye.py:RandomFisheye.apply_transform
    error: "RuntimeError: Expected all tensors to be on the same device, but found at least two devices"
  rotate-device:
    <<: *placement
    subjects: [kornia.geometry.rotate]
    location: kornia/geometry/transform/affwarp.py:rotate
  renamed-device:
    <<: *placement
    subjects: [kornia.geometry.axis_angle_to_rotation_matrix]
    aliases: [kornia.geometry.conversions.angle_axis_to_rotation_matrix]
    location: kornia/geometry/conversions.py:axis_angle_to_rotation_matrix
  bins-loop:
    kind: launch-bound
    owner: library
    device: cuda
    subjects: [kornia.filters.split_levels]
    location: kornia/filters/levels.py:_bins
  shared-device:
    <<: *placement
    subjects: [kornia.color.Sepia, kornia.color.RgbToXyz, kornia.color.XyzToRgb, kornia.color.RgbToLab,
               kornia.color.LabToRgb, kornia.color.RgbToLuv]
    location: kornia/color/utils.py:_apply_matrix
  solve-double:
    kind: unsupported-dtype
    owner: library
    device: mps
    subjects: [kornia.geometry.get_tps_transform, kornia.augmentation.RandomThinPlateSpline]
    location: kornia/core/utils.py:_solve_in_double
    error: "TypeError: Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
  labels-loop:
    kind: launch-bound
    owner: library
    device: mps
    subjects: [kornia.contrib.connected_components]
    location: kornia/contrib/connected_components.py:connected_components
  median-slow:
    kind: slow-path
    owner: library
    device: mps
    subjects: [kornia.filters.median_blur, kornia.filters.MedianBlur]
    aten_op: aten::median
    location: kornia/filters/median.py:median_blur
  canny-wrong: &wrong
    kind: wrong-result
    owner: library
    device: mps
    subjects: [kornia.filters.canny]
    location: kornia/filters/canny.py:canny
  canny-half: { <<: *wrong, settings: [float16] }
  canny-backward: { <<: *wrong, settings: [backward] }
  canny-strided:
    <<: *wrong
    kind: crash
    settings: [strided]
    error: "RuntimeError: view size is not compatible with input tensor's size and stride. Use .reshape(...) instead."
  raw-wrong: { <<: *wrong, subjects: [kornia.color.raw_to_rgb], location: "kornia/color/raw.py:raw_to_rgb" }
  edges-loop: { <<: *wrong, kind: launch-bound, subjects: [kornia.EdgeDetector], location: "kornia/distort.py:EdgeDetector.forward" }
  normalize-device: { <<: *placement, subjects: [kornia.enhance.Normalize], location: "kornia/enhance/normalize.py:Normalize.forward" }
  gamma-device: { <<: *placement, subjects: [kornia.enhance.AdjustGamma], location: "kornia/enhance/adjust.py:AdjustGamma.forward" }
  dice-device: { <<: *placement, subjects: [kornia.losses.DiceLoss], location: "kornia/losses/dice.py:DiceLoss.forward" }
  fit-missing:
    <<: *wrong
    kind: missing-op
    subjects: [kornia.geometry.Homography]
    location: kornia/geometry/registration.py:Homography.forward
    aten_op: aten::geqrf
  cumsum-wrong: &kernel
    kind: wrong-result
    owner: torch
    device: mps
    subjects: []
    aten_op: aten::cumsum
  conv-wrong: { <<: *kernel, aten_op: "aten::convolution" }
  clamp-wrong: { <<: *kernel, aten_op: "aten::clamp" }
  where-wrong: { <<: *kernel, aten_op: "aten::where.self" }
  norm-backward-wrong: { <<: *kernel, aten_op: "aten::native_layer_norm_backward" }
  sort-slow: { <<: *kernel, kind: slow-path, aten_op: "aten::sort.stable" }
  pool-abort: { <<: *kernel, kind: crash, aten_op: "aten::max_pool2d_with_indices", error: "Fatal Python error: Aborted" }
  wrap-missing: { <<: *kernel, kind: missing-op, aten_op: "aten::roll", error: "RuntimeError: MPS: Unsupported wrap mode" }
  exp-missing:
    <<: *kernel
    kind: missing-op
    aten_op: aten::linalg_matrix_exp
    error: "NotImplementedError: The operator 'aten::linalg_matrix_exp' is not currently implemented for the MPS device."

cases:
  - finding: sobel-device
    same: true
    title: Edge filter unusable with my graphics card
    body: |
      ### Describe the bug
      Training dies on the first batch.
      ```
      Traceback (most recent call last):
        File "C:\env\Lib\site-packages\kornia\filters\sobel.py", line 161, in sobel
          edges = spatial_gradient(input, normalized=normalized)
        File "C:\env\Lib\site-packages\kornia\filters\sobel.py", line 71, in spatial_gradient
          out = F.conv2d(padded, kernel)
      RuntimeError: Input type (torch.cuda.FloatTensor) and weight type (torch.FloatTensor) should be the same
      ```
      ### Environment
      CUDA runtime version: 12.1
  - finding: sobel-device
    same: true
    title: "[Bug]: Sobel kernel is always built on the CPU"
    body: The kernel ignores where the input lives.
  - finding: sobel-device
    same: true
    pull: true
    title: "fix(filters): pass device through in sobel"
    body: |
      The kernel was created without a device, so GPU inputs raised.
      - [x] Bug fix
      - [ ] Performance improvement
  - finding: sobel-device
    same: false
    title: "`laplacian` raises on CUDA"
    body: |
      `kornia.filters.sobel` works with the very same tensor, but `laplacian` gives
      RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!
  - finding: sobel-device
    same: false
    title: sobel returns NaN gradients on flat images
    body: Seen on cuda and on the CPU. The square root at zero is to blame.
  - finding: sobel-device
    same: false
    title: Cannot export Sobel to ONNX from a CUDA model
    body: The exporter stops with an error about a dynamic pad.
  - finding: sobel-device
    same: false
    title: Document the normalisation of sobel
    body: |
      The page does not say what `normalized` divides by.
      <!-- If this is a device mismatch or a crash on the GPU, use the bug template. -->
      ### Environment
      - GPU: RTX 3090
  - finding: sobel-device
    same: held
    title: sobel doesn't work on my Mac
    body: I get an error with device mps. Any idea?
  - finding: fisheye-device
    same: true
    title: Fisheye augmentation fails after .to("cuda")
    body: |
      ```python
      aug = K.RandomFisheye(center, center, gamma).to("cuda")
      aug(images)
      ```
      ```
      RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!
      ```
  - finding: fisheye-device
    same: true
    title: RandomFisheye only runs on CPU
    body: Give it a batch on the GPU and it throws.
  - finding: fisheye-device
    same: false
    title: RandomPlasmaShadow mixes devices
    body: |
      ```python
      pipeline = K.AugmentationSequential(K.RandomFisheye(c, c, g), K.RandomPlasmaShadow())
      ```
      File "kornia/augmentation/_2d/intensity/plasma.py", line 140, in apply_transform
      RuntimeError: Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu!
  - finding: fisheye-device
    same: held
    title: RandomPlasmaShadow mixes devices
    body: Its noise map stays on the CPU. `RandomFisheye` has the same problem.
  - finding: fisheye-device
    same: false
    title: RandomFisheye raises for a batch of one
    body: |
      On cuda:0 and on cpu alike:
      ValueError: expected gamma of shape (2,), got (1,)
  - finding: rotate-device
    same: true
    title: rotate fails when the angle is a CPU tensor and the image is not
    body: "`kornia.geometry.rotate(img.cuda(), angle)` complains about two devices."
  - finding: rotate-device
    same: false
    title: Boxes stay on the CPU when I rotate them with RandomRotation
    body: The image is on cuda, the boxes are not.
  - finding: rotate-device
    same: false
    title: Device mismatch in my data loader
    body: "`torchvision.transforms.functional.rotate` gets a CPU tensor while the model is on cuda."
  - finding: renamed-device
    same: true
    title: angle_axis_to_rotation_matrix creates its identity on the wrong device
    body: Breaks every GPU pose pipeline.
  - finding: shared-device
    same: true
    title: Colour conversions break on GPU
    body: "The constants in `_apply_matrix` (kornia/color/utils.py) are never moved."
  - finding: shared-device
    same: held
    title: RgbToLab has a device mismatch on CUDA
    body: The white point stays on the CPU.
  - finding: solve-double
    same: true
    title: RandomThinPlateSpline does not work on Apple silicon
    body: |
      ```
      TypeError: Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64.
      ```
  - finding: solve-double
    same: true
    pull: true
    title: Avoid float64 on MPS in _solve_in_double
    body: Metal has no doubles, so stay in single precision there.
  - finding: solve-double
    same: false
    title: get_tps_transform does not support float16
    body: "RuntimeError: \"lu_factor_cuda\" not implemented for 'Half'"
  - finding: labels-loop
    same: true
    title: connected_components takes ages on GPU
    body: A Python loop runs one max pool for each iteration, so my A100 sits idle.
  - finding: labels-loop
    same: true
    pull: true
    title: Speed up connected components
    body: "`connected_components` now stops as soon as the labels settle."
  - finding: labels-loop
    same: false
    title: connected_components merges regions that touch at a corner
    body: I expected 4-connectivity. Labels come out wrong for a checkerboard.
  - finding: labels-loop
    same: false
    title: distance_transform is slow
    body: It needs 900 ms here. For comparison, `connected_components` is fast on the same mask.
  - finding: labels-loop
    same: true
    title: "Tracking: GPU follow-ups"
    body: |
      ## Broken
      - [ ] `RandomSnow` mixes devices
      ## Too many kernel launches
      - [ ] `connected_components`
  - finding: labels-loop
    same: false
    title: "Tracking: GPU follow-ups"
    body: |
      ## Device mismatch
      - [ ] `connected_components`
      ## Slow
      - [ ] `distance_transform`
  - finding: median-slow
    same: true
    title: MedianBlur 20 times slower on an M2 than on its CPU
    body: Kernel size 5, full HD.
  - finding: median-slow
    same: held
    title: median_blur is slow on CUDA
    body: OpenCV beats my RTX 4090.
  - finding: median-slow
    same: false
    repository: pytorch/pytorch
    title: "[MPS] torch.median is slow"
    body: I reach it through kornia.filters.median_blur.
  - finding: canny-wrong
    same: true
    title: Canny finds no edges on mps
    body: With `kornia.filters.canny` the CPU output looks right and the MPS output is all zeros.
  - finding: canny-wrong
    same: false
    title: canny differs from OpenCV
    body: The thresholds seem to be on another scale.
  - finding: canny-wrong
    same: false
    title: canny is slow on MPS
    body: Hysteresis syncs in every round. The results are correct.
  - finding: cumsum-wrong
    same: true
    repository: pytorch/pytorch
    labels: ["module: mps", "module: correctness (silent)"]
    title: cumsum over a transposed view
    body: |
      ### 🐛 Describe the bug
      ```python
      x.t().cumsum(0)
      ```
      ### Versions
      Is CUDA available: False
  - finding: cumsum-wrong
    same: false
    repository: pytorch/pytorch
    labels: ["module: cuda"]
    title: torch.cumsum gives wrong results for large tensors
    body: Past 2**31 elements on an H100. MPS was not tried.
  - finding: cumsum-wrong
    same: false
    repository: pytorch/pytorch
    title: "[MPS] logcumsumexp is incorrect"
    body: Unlike `torch.cumsum`, it returns NaN.
  - finding: cumsum-wrong
    same: false
    repository: pytorch/pytorch
    title: "[inductor] cumsum miscompiled on MPS, wrong values"
    body: Eager mode is right.
  - finding: cumsum-wrong
    same: false
    repository: pytorch/pytorch
    title: torch.cumsum is inaccurate in float32
    body: |
      A million ones on the CPU do not add up.
      ### Versions
      OS: macOS 14.1 (arm64)
      CPU: Apple M2
  - finding: conv-wrong
    same: true
    repository: pytorch/pytorch
    title: "nn.Conv2d output on MPS doesn't match CPU for sliced weights"
    body: The error is in the hundreds.
  - finding: conv-wrong
    same: false
    repository: pytorch/pytorch
    title: "[MPS] Conv2d backward gives wrong weight gradients"
    body: The output itself is right.
  - finding: where-wrong
    same: true
    repository: pytorch/pytorch
    title: "[MPS] torch.where picks the wrong branch for broadcast masks"
    body: ""
  - finding: where-wrong
    same: false
    repository: pytorch/pytorch
    title: "[MPS] softmax is wrong where the row is fully masked"
    body: "`torch.softmax` gives NaN."
  - finding: norm-backward-wrong
    same: true
    repository: pytorch/pytorch
    title: LayerNorm gradients are incorrect on MPS
    body: Only with a non-contiguous input.
  - finding: norm-backward-wrong
    same: false
    repository: pytorch/pytorch
    title: LayerNorm output is incorrect on MPS
    body: Only with a non-contiguous input.
  - finding: sort-slow
    same: true
    repository: pytorch/pytorch
    title: "MPS: sort is 30x behind the CPU"
    body: "`torch.sort` on a million floats."
  - finding: sort-slow
    same: false
    repository: pytorch/pytorch
    title: "[MPS] topk is slower than sort"
    body: "`torch.topk` needs 80 ms, while `torch.sort` needs 4 ms."
  - finding: sort-slow
    same: false
    repository: pytorch/pytorch
    title: Some sort of slowdown in MPS matmul
    body: "`torch.matmul` lost a third of its throughput."
  - finding: pool-abort
    same: true
    repository: pytorch/pytorch
    title: MaxPool2d kills the Python process on MPS
    body: |
      ```
      /AppleInternal/Library/MPSNDArray.mm:91: failed assertion `buffer is not large enough'
      ```
  - finding: pool-abort
    same: false
    repository: pytorch/pytorch
    title: "[MPS] adaptive_max_pool2d aborts"
    body: Only for sizes that do not divide.
  - finding: pool-abort
    same: false
    repository: pytorch/pytorch
    title: "[MPS] max_pool2d rejects int64"
    body: "RuntimeError: MPS does not support max_pool2d with int64 input"
  - finding: exp-missing
    same: true
    repository: pytorch/pytorch
    title: My physics model will not run on a MacBook
    body: "NotImplementedError: The operator 'aten::linalg_matrix_exp' is not currently implemented for the MPS device."
  - finding: exp-missing
    same: true
    repository: pytorch/pytorch
    title: Please add torch.linalg.matrix_exp for Apple silicon
    body: Lie group code needs it.
  - finding: exp-missing
    same: false
    repository: pytorch/pytorch
    title: "[XPU] Implement linalg_matrix_exp"
    body: MPS and CUDA are out of scope.
  - { finding: fisheye-device, same: true, title: RandomFisheye works only on the CPU, body: A CUDA batch raises. }
  - { finding: fisheye-device, same: true, title: RandomFisheye works at home but fails on a GPU node, body: "" }
  - { finding: fisheye-device, same: false, title: Odd placement of the centre in RandomFisheye, body: It sits in a corner. }
  - finding: fisheye-device
    same: true
    title: Trouble on CUDA
    body: I could not run `RandomFisheye` on my card, it throws at once.
  - finding: fisheye-device
    same: held
    title: Some generators mix devices
    body: "Seen on CUDA. #12 had this for `RandomFisheye`."
  - finding: fisheye-device
    same: true
    title: "`torch.stack` sees two devices"
    body: "`K.RandomFisheye` raises as soon as the batch is on cuda."
  - finding: canny-wrong
    same: true
    title: Edge maps are wrong on MPS
    body: "The output of `kornia.filters.canny` is not correct there, and it is on the CPU."
  - finding: canny-wrong
    same: held
    title: canny gives wrong edges at the border
    body: I call `canny(image.to("mps"))` and the outer pixels are always edges.
  - finding: canny-wrong
    same: held
    title: canny is wrong for thin lines on both CPU and MPS
    body: "`canny` drops them."
  - { finding: median-slow, same: false, title: median_blur leaves artifacts after a 2x zoom, body: See the picture. }
  - { finding: labels-loop, same: false, title: Sync the connected_components tutorial with its API, body: "" }
  - finding: labels-loop
    same: false
    pull: true
    title: "feat: add connected_components"
    body: A vectorised labelling that is faster than the one in scikit-image.
  - finding: labels-loop
    same: held
    pull: true
    title: Rework connected_components
    body: Simpler, and a little faster.
  - finding: sort-slow
    same: false
    repository: pytorch/pytorch
    title: "[MPS] torch.topk is slower than torch.sort"
    body: I measure 80 ms for the first and 4 ms for `torch.sort`.
  - finding: cumsum-wrong
    same: true
    repository: pytorch/pytorch
    title: Numerical mismatch on Apple silicon
    body: "`torch.cumsum` works for short inputs but disagrees with the CPU past 4096 elements."
  - finding: cumsum-wrong
    same: false
    repository: pytorch/pytorch
    title: "[MPS] torch.cumprod is wrong but torch.cumsum works"
    body: Both take the same path.
  - { finding: wrap-missing, same: true, repository: pytorch/pytorch, pull: true, title: "[MPS] Wrap mode for torch.roll", body: "" }
  - { finding: wrap-missing, same: false, repository: pytorch/pytorch, title: "[MPS] torch.roll is wrong in wrap mode", body: "" }
  - finding: wrap-missing
    same: false
    repository: pytorch/pytorch
    title: torch.roll fails on MPS
    body: "RuntimeError: MPS: Unsupported mirror mode"
  - finding: exp-missing
    same: held
    title: so3_exp needs a CPU fallback for torch.linalg.matrix_exp on MPS
    body: A round trip is cheap for such small matrices.
  - finding: cumsum-wrong
    same: true
    repository: pytorch/pytorch
    title: "[MPS] cumsum/cumprod/cummax are wrong for views"
    body: ""
  - { finding: sobel-device, same: held, title: Problem on my GPU, body: The sobel filter fails for CUDA images. }
  - finding: sobel-device
    same: true
    pull: true
    title: Small device fix
    body: The kernel of kornia/filters/sobel was always made on the CPU.
  - finding: rotate-device
    same: held
    title: Flags stay on the CPU
    body: In `RandomFlip` the `rotate` mask is left on the CPU for CUDA batches.
  - finding: shared-device
    same: held
    title: "`white_balance` fails on CUDA"
    body: |
      File ~/env/kornia/color/utils.py:20, in Colour._apply_matrix(self, image)
      File ~/env/kornia/color/balance.py:9, in white_balance(image)
      RuntimeError: Expected all tensors to be on the same device, but found at least two devices
  - finding: rotate-device
    same: false
    title: "A scalar `rotate` keeps `RandomRotateBox(rotate=...)` on the CPU"
    body: Its range is made on the CPU, so CUDA batches fail.
  - finding: rotate-device
    same: false
    pull: true
    title: "fix: rotate ranges stay on the right device"
    body: "`RandomRotateBox` made them on the CPU."
  - finding: bins-loop
    same: false
    title: "perf: batched bins for `tone_map`"
    body: It made a sync for each channel.
  - finding: bins-loop
    same: true
    title: "`_bins` syncs for each channel"
    body: That is slow on a GPU.
  # Names: whole ones, wildcards, families and aliases.
  - { finding: edges-loop, same: false, pull: true, title: "perf: vectorize edge padding of tiles", body: "" }
  - { finding: edges-loop, same: false, pull: true, title: vectorize distort step of the lens demo, body: "" }
  - { finding: normalize-device, same: false, title: keep normalize constants on the right device, body: "`HardNet` made them on the CPU." }
  - { finding: raw-wrong, same: true, title: "raw_to_*: colours on MPS disagree with the CPU", body: "" }
  - { finding: raw-wrong, same: true, title: "`raw_to_{rgb,yuv}` is wrong on MPS", body: "" }
  - { finding: raw-wrong, same: false, title: "rgb_to_*: colours on MPS disagree with the CPU", body: "" }
  - finding: gamma-device
    same: held
    title: Modules forget their tensors on .cuda()
    body: Take `AdjustHue`; all its neighbours do likewise.
  - finding: gamma-device
    same: held
    title: "`AdjustHue` leaves its factor on the CPU"
    body: The other modules in kornia/enhance/adjust.py are written alike.
  - { finding: gamma-device, same: false, title: "`AdjustHue` leaves its factor on the CPU", body: See kornia/enhance/adjust.py. }
  - finding: clamp-wrong
    same: true
    repository: pytorch/pytorch
    title: Clipping gives wrong values on MPS
    body: "```\nx = torch.randn(4, device='mps')\ntorch.clip(x, 0, 1)\n```"
  - finding: dice-device
    same: true
    title: Losses ignore .to(device)
    body: "`FocalLoss` keeps its weights on the CPU, and so do all other losses."
  - finding: dice-device
    same: false
    title: Losses ignore .to(device)
    body: Well, only `FocalLoss` does.
  # The op and the symptom in one passage.
  - finding: edges-loop
    same: false
    pull: true
    title: Spring cleaning
    body: |
      * vectorized the colour tables
      * removed a Python loop from the docs builder
      * mention `EdgeDetector` in the index
  - finding: edges-loop
    same: true
    pull: true
    title: Spring cleaning
    body: |
      * mention the colour tables in the index
      * while here, rewrite the tiling of `EdgeDetector` so that it
        no longer makes a host sync for each tile
  - finding: edges-loop
    same: true
    title: "Tracking: GPU follow-ups"
    body: |
      - Too many kernel launches
        - `EdgeDetector`
      - Device mismatch
        - `RandomSnow`
  - { finding: edges-loop, same: false, title: "`EdgeDetector`: for loop skips the last pixel", body: "" }
  # Several symptoms in one report.
  - finding: exp-missing
    same: true
    repository: pytorch/pytorch
    pull: true
    title: "[MPS] matrix_exp support"
    body: "A known limit, past 2**16 rows: failed assertion `buffer is not large enough'"
  - finding: edges-loop
    same: true
    pull: true
    title: Let EdgeDetector pass torch.compile
    body: This removes the Python loop over the batch.
  - finding: cumsum-wrong
    same: true
    repository: pytorch/pytorch
    title: Support long inputs for cumsum on MPS
    body: Past 65536 elements the results are wrong.
  - finding: bins-loop
    same: true
    title: "`tone_map` is slow"
    body: Nearly all of it is `_bins`, which makes a sync for each channel.
  - finding: edges-loop
    same: true
    title: "`tone_map` is slow"
    body: It loops over the batch. `EdgeDetector` makes a host sync for each image.
  # The same kernel.
  - { finding: fit-missing, same: false, title: "`Homography` needs `matrix_exp`, which MPS lacks", body: "" }
  - { finding: fit-missing, same: true, title: "`Homography` needs `geqrf`, which MPS lacks", body: "" }
  - { finding: fit-missing, same: false, pull: true, title: "[feat] Add Homography", body: Tested on CPU and MPS. }
  # The same setting.
  - { finding: canny-wrong, same: false, title: canny returns NaN in float16 on MPS, body: "" }
  - { finding: canny-wrong, same: false, title: canny has NaN gradients on MPS, body: "" }
  - { finding: canny-wrong, same: false, title: canny returns NaN on MPS, body: Only float16 inputs give NaN. }
  - { finding: canny-half, same: true, title: canny returns NaN in float16, body: Seen on the CPU. }
  - { finding: canny-half, same: true, title: canny returns NaN, body: The epsilon is zero in half precision. }
  - { finding: canny-half, same: true, pull: true, title: Make canny work in fp16, body: "" }
  - { finding: canny-half, same: false, title: canny returns NaN on MPS, body: The CPU is right. }
  - { finding: canny-half, same: false, title: canny is slow in float16, body: "" }
  - { finding: canny-half, same: false, title: canny is wrong for non-contiguous images, body: Also in float16. }
  - { finding: canny-half, same: false, title: canny has NaN gradients in float16, body: The forward is finite. }
  - { finding: canny-backward, same: true, title: canny has NaN gradients on flat images, body: "" }
  - { finding: canny-backward, same: false, title: canny returns NaN in float16, body: "" }
  - { finding: canny-strided, same: true, title: canny raises for non-contiguous images, body: It calls view(). }
  - { finding: canny-strided, same: false, title: canny raises for an empty batch, body: "" }
  - finding: canny-strided
    same: true
    title: canny rejects my crop
    body: "RuntimeError: view size is not compatible with input tensor's size and stride"
  # Text that is no complaint.
  - { finding: edges-loop, same: false, pull: true, title: "docs: update the roadmap", body: "- `EdgeDetector` makes many kernel launches" }
  - { finding: canny-half, same: false, pull: true, title: "feat: add edge metrics", body: "`canny` gives NaN for an empty float16 image." }
  - { finding: edges-loop, same: held, title: "Tracking: GPU work", body: "Slow: `distort.*`" }
  - { finding: fisheye-device, same: true, pull: true, title: RandomFisheye cuda fix, body: "" }
  - { finding: fisheye-device, same: false, pull: true, title: Tidy RandomFisheye, body: A clearer error. Tested on CUDA. }
  - { finding: canny-half, same: false, pull: true, title: Fix wrong edge order in canny, body: Tested in float16 too. }
