# Values to try for a parameter, by its name or its annotation; docs/catalog.md gives the syntax.
# The first name of an entry may stand for its first value in other entries and in recipes.
arguments:
  # Tensors
  "image, image?, images, img*, *_img, *_image, input, input?, inputs, x, tensor, src, data, features, feat*, pred, prediction, logits, y, output, pixel_values":
    - torch.rand(B, 3, H, W)
    - torch.rand(B, 1, H, W)
    - torch.rand(B, 3, 4, H, W)
    - torch.rand(B, 4, H, W)
  "gray, depth, depth_*, *_depth, heatmap*, disparity*, response": ["torch.rand(B, 1, H, W)"]
  "target, targets":
    - torch.rand(B, 3, H, W)
    - torch.randint(0, 3, (B, H, W))
    - torch.randint(0, 2, (B, 1, H, W))
    - torch.randint(0, 3, (B,))
  "preds, y_pred, y_true, y_hat": ["torch.rand(B, 3, H, W)", "torch.rand(N)", "torch.rand(N, 3)", "torch.randint(0, 2, (N,))"]
  "waveform, waveforms, audio, wav, signal": ["torch.rand(B, 256 * N) * 2 - 1"]
  "specgram, spectrogram, mel*": ["torch.rand(B, 201, 4 * N)"]
  "hidden_states, sequence, embeddings, tokens, query, q, key, value": ["torch.rand(B, N, 32)", "torch.rand(B, 2, N, 32)"]
  "input_ids, token_ids": ["torch.randint(0, 3, (B, N))"]
  "volume, volumes, voxels": ["torch.rand(B, 1, 16, H, W)"]
  "labels, label": ["torch.randint(0, 3, (B, H, W))", "torch.randint(0, 3, (B,))"]
  "mask, masks": ["torch.rand(B, 1, H, W) > 0.5", "torch.ones(B, 1, H, W)", "torch.ones(B, N)"]
  "points, points?, points_*, *_points, pts*, point*, keypoints*, kpts*, kp?, coords, *_coordinates":
    - torch.rand(B, N, 2)
    - torch.rand(B, N, 3) + 1
    - torch.rand(N, 2)
    - torch.rand(N, 3) + 1
  "matrix, mat, transform, transformation*": ["torch.eye(3).repeat(B, 1, 1)", "torch.eye(2, 3).repeat(B, 1, 1)", "torch.eye(4).repeat(B, 1, 1)", "torch.eye(3, 4).repeat(B, 1, 1)"]
  "kernel": ["torch.ones(3, 3)", "torch.ones(1, 3, 3)", "torch.ones(1, 3, 3, 3)"]
  "weights": ["torch.rand(B, N)"]
  "weight, pos_weight, class_weights": ["torch.rand(3) + 0.5", "torch.rand(1) + 0.5", "torch.rand(5) + 0.5"]
  "grid": ["torch.rand(B, H, W, 2)"]
  "boxes, boxes_?, bbox*":
    - torch.tensor([[[1.0, 1.0], [9.0, 1.0], [9.0, 9.0], [1.0, 9.0]]]).repeat(B, 1, 1)
    - torch.tensor([[1.0, 1.0, 9.0, 9.0]]).repeat(N, 1)
    - torch.tensor([[[1.0, 1.0, 9.0, 9.0]]]).repeat(B, N, 1)
    - torch.tensor([[[1.0, 1.0], [9.0, 1.0], [9.0, 9.0], [1.0, 9.0]]]).repeat(B, N, 1, 1)
  "angle, angles, yaw, pitch, roll": ["torch.rand(B) * 30", "30.0"]
  "center": ["torch.full((B, 2), 8.0)", "torch.full((B, 3), 2.0)"]
  "translation, translations": ["torch.rand(B, 2)", "torch.rand(B, 3)"]
  "mean, std": ["torch.full((3,), 0.5)", "0.5"]

  # Sizes
  "kernel_size, window_size, ksize": ["3", "(3, 3)", "(3, 3, 3)", "5"]
  "size, dsize, *_size, shape, *_shape": ["(H, W)", "16", "(4, H, W)", "(16, 16)"]
  "height, *_height, h": ["H"]
  "width, *_width, w": ["W"]
  "depth, *_depth": ["4"]
  "batch_size": ["B"]
  "channels, *_channels, in_*, out_*, num_classes, num_features": ["3", "8"]
  "dim, *_dim, d_model, hidden*": ["32", "1"]
  "*heads, nhead": ["2"]

  # Numbers
  "sigma, sigma*": ["(1.5, 1.5)", "1.5", "torch.full((B, 2), 1.5)", "(1.5, 1.5, 1.5)"]
  "factor, *_factor, alpha, beta, gamma, threshold*": ["0.5", "torch.full((B,), 0.5)", "2"]
  "scale": ["(0.8, 1.0)", "torch.full((B, 2), 0.8)", "2.0"]
  "padding": ["1", "(1, 1, 1, 1)"]
  "padding_size, pad_size": ["torch.ones(B, 4)"]
  "mode, interpolation": ["'bilinear'"]
  "dtype": ["torch.float32"]
  "device": ["torch.device(device)"]

  # By annotation. A subscripted one is written in lower case, with ; for its commas.
  "Tensor":
    - torch.rand(B, 3, H, W)
    - torch.rand(B, 3, 3)
    - torch.rand(B, N, 2)
    - torch.rand(B, 3)
  "int": ["3", "32"]
  "float": ["0.5", "1.0"]
  "bool": ["False"]
  "tuple?int;int?": ["(3, 3)", "(H, W)"]
  "tuple?int;int;int?": ["(3, 3, 3)", "(4, H, W)"]
  "tuple?float;float?": ["(0.2, 0.8)", "(1.0, 2.0)"]
  "tuple?float;float;float?": ["(0.5, 0.5, 0.5)"]
  "list?int?, sequence?int?, tuple?int;...?": ["[1, 1, 1, 1]", "[3, 3]"]
  "list?tensor?, sequence?tensor?, tuple?tensor;tensor?, tuple?tensor;...?":
    - "[image, image]"
    - (torch.randint(0, 2, (N,)), torch.randint(0, 2, (N,)))
    - (torch.rand(N, 3), torch.randint(0, 3, (N,)))
  "Module": ["torch.nn.Identity()"]

# Names that may stand for any tensor. An image is tried for them, but proves little.
vague: [x, y, input, "input?", inputs, tensor, src, data, "feat*", output]

# The usual values of an option, for an op whose documentation lists none.
options:
  "padding_mode, pad_mode": [zeros, border, reflection, constant, reflect, replicate]
  "border_type": [constant, reflect, replicate, circular]
  "mode, interpolation, resample": [nearest, bilinear, bicubic]
  "reduction": [none, mean, sum]

# Flags that are never flipped, and methods that are never called. They leave the tensors' world.
left_alone:
  [pretrained*, "*download*", progress, verbose, debug, "*compile*", "show*", "save*", "load*", "print*",
   "plot*", "visuali?e*", "*onnx*", "export*", "from_pretrained", "write", "*_file", to, cpu, cuda, train, eval,
   "*numpy*", "*pil*", "*dlpack*", "register_*", "set_rng_*"]
