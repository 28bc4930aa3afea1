# kornia's own parameter names, and calls that neither its examples nor a guess give.
# docs/catalog.md gives the syntax. What does not fit the installed version is skipped.
arguments:
  "camera_matrix, K, K?, intrinsics, *camera_matrix*":
    - torch.tensor([[30.0, 0.0, 16.0], [0.0, 30.0, 16.0], [0.0, 0.0, 1.0]]).repeat(B, 1, 1)
    - torch.eye(4).repeat(B, 1, 1)
  "pose, extrinsics, *trans_*, T": ["torch.eye(4).repeat(B, 1, 1)", "torch.eye(3).repeat(B, 1, 1)"]
  "homography, M, H, *_homo_*, trans_mat": ["torch.eye(3).repeat(B, 1, 1)", "torch.eye(2, 3).repeat(B, 1, 1)", "torch.eye(3, 4).repeat(B, 1, 1)", "torch.eye(4).repeat(B, 1, 1)"]
  "rotation, R, R?, rotation_matrix, rmat": ["torch.eye(3).repeat(B, 1, 1)"]
  "t, t?, tvec": ["torch.rand(B, 3, 1)", "torch.rand(B, 3)"]
  "Fm, F_mat, E_mat": ["torch.rand(B, 3, 3)"]
  "P, P?": ["torch.rand(B, 3, 4)"]
  "x1, x2": ["torch.rand(B, N, 2)"]
  "quaternion": ["torch.nn.functional.normalize(torch.rand(B, 4), dim=-1)"]
  "axis_angle": ["torch.rand(B, 3)"]
  "dist": ["torch.rand(B, 4) / 100"]
  "laf, LAF, lafs*, laf?": ["torch.tensor([[4.0, 0.0, 12.0], [0.0, 4.0, 12.0]]) + torch.rand(B, N, 2, 3)"]
  "desc1, desc2, descriptors*": ["torch.rand(N, 32)"]
  "patch, patches": ["torch.rand(N, 1, 32, 32)", "torch.rand(N, 1, 19, 19)", "torch.rand(N, 1, 41, 41)"]
  "batch_shape": ["torch.Size([B, 3, H, W])", "torch.Size([B, 3, 8, H, W])"]
  "degrees": ["15.0"]
  "shear": ["(-5.0, 5.0)", "torch.rand(B, 2) / 5"]
  "translate": ["(0.1, 0.1)"]
  "scale_factor": ["torch.full((B, 2), 0.8)"]
  "cfa": ["kornia.color.CFA.BG"]
  "jpeg_quality": ["torch.full((B,), 50.0)"]
  "bits": ["3"]
  "view": ["{'keypoints': torch.rand(1, N, 2) * 32, 'descriptors': torch.rand(1, N, 256), 'image_size': torch.tensor([[32, 32]])}"]
  "PinholeCamera": ["kornia.geometry.PinholeCamera(pose, pose, torch.full((B,), H), torch.full((B,), W))"]
  "Quaternion": ["kornia.geometry.quaternion.Quaternion(quaternion)"]
  "So2": ["kornia.geometry.liegroup.So2(torch.randn(B, dtype=torch.complex64))"]
  "So3": ["kornia.geometry.liegroup.So3(Quaternion)"]
  "Vector2": ["kornia.geometry.vector.Vector2(torch.rand(B, 2))"]
  "Vector3": ["kornia.geometry.vector.Vector3(torch.rand(B, 3) + 1)"]
  "Scalar": ["kornia.geometry.vector.Scalar(torch.rand(B))"]
  "corners": ["torch.tensor([[1.0, 1.0], [9.0, 1.0], [9.0, 9.0], [1.0, 9.0]]).repeat(B, N, 1, 1)"]
  "float_mask": ["(torch.rand(B, 1, H, W) > 0.5).float()"]
  "pipeline": ["kornia.augmentation.RandomAffine(15.0, p=1.0)"]

# kornia's manual lists these, and no package exports them.
in_manual: [AffineTransform, EfficientViTBackbone, EfficientViTLargeBackbone, ModelBase, Prompts, SegmentationResults, Z1Projection]

recipes:
  # Containers, with all that they can carry
  "*.AugmentationSequential":
    - op(pipeline, kornia.augmentation.RandomHorizontalFlip(p=1.0), data_keys=['input', 'mask', 'bbox', 'keypoints'])(image, float_mask, corners, torch.rand(B, N, 2) * H)
    - op(kornia.augmentation.RandomVerticalFlip(p=1.0), data_keys=['input', 'mask'])(image, float_mask)
    - op(kornia.augmentation.RandomCrop((H // 2, W // 2), padding=2), kornia.augmentation.RandomPerspective(p=0.5), data_keys=['input', 'mask', 'bbox_xyxy', 'keypoints'])(image, torch.randint(0, 3, (B, 1, H, W)), torch.tensor([1.0, 1.0, 9.0, 9.0]).repeat(B, N, 1), torch.rand(B, N, 2) * H)
    - op(kornia.augmentation.RandomResizedCrop((H, W)), kornia.augmentation.ColorJiggle(0.1, 0.1, p=1.0), kornia.augmentation.RandomErasing(p=1.0), data_keys=['input', 'mask', 'bbox_xywh'])(image, mask, torch.tensor([1.0, 1.0, 8.0, 8.0]).repeat(B, N, 1))
  "*.Hyperplane": ["op(Vector3, Scalar).signed_distance(Vector3)"]

  # Whole models, with random weights
  "*.SOLD2, *.SOLD2_detector": ["op(False, kornia.feature.sold2.structures.DetectorCfg(max_num_junctions=16)).eval()(torch.rand(1, 1, 64, 64))"]
  "*.DeDoDe": ["op('L', 'B').eval()(torch.rand(1, 3, 32, 32), n=16)"]
  "*.DeFMO": ["op(False).eval()(torch.rand(1, 6, 32, 32))"]
  "*.LightGlueMatcher":
    - "op('disk', {'n_layers': 1}).eval()(torch.rand(16, 128), torch.rand(16, 128), (laf)[:1], (laf)[:1])"
  "*.?*HardNet": ["op(16).eval()(torch.rand(1, 1, 64, 64))"]
  "*.FaceDetector": ["op().eval()(torch.rand(1, 3, 64, 64) * 255)"]
  "*.Sam":
    - "op.from_config(kornia.models.sam.SamConfig('mobile_sam')).eval()(torch.rand(1, 3, 1024, 1024), [{'points': (torch.rand(1, 2, 2) * 1024, torch.ones(1, 2))}], False)"
  "*.RTDETR": ["op.from_config(kornia.models.rt_detr.RTDETRConfig('resnet18d', 4, head_num_queries=16)).eval()(torch.rand(1, 3, 64, 64))"]
  "*.VisualPrompter": ["op(kornia.models.sam.SamConfig('mobile_sam')).preprocess_image(image)"]
  "*.EfficientViT": ["op(kornia.models.efficient_vit.backbone.efficientvit_backbone_b0()).eval()(torch.rand(1, 3, 64, 64))"]
  "*.MoonViT": ["op(kornia.models.kimi_vl.MoonViTConfig(28, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32))(torch.rand(B, 3, 28, 28))"]
  "*.SigLip2VisionModel": ["op(kornia.models.siglip2.config.SigLip2VisionConfig(32, 8, 3, 32, 1, 2, 32))(torch.rand(B, 3, 32, 32))"]
  "*.SmolVLM2": ["op(16, 16)(torch.rand(B, N, 16), torch.rand(B, N, 16))"]
  "*.DETRPostProcessor": ["op(0.5, 4, 8)(torch.randn(B, 16, 4), torch.rand(B, 16, 4), torch.tensor([32, 32]).repeat(B, 1))"]
  "*.ImageEncoderViT": ["op(32, patch_size=8, embed_dim=16, depth=2, num_heads=2, out_chans=8, use_rel_pos=True, window_size=2, global_attn_indexes=(1,))(torch.rand(B, 3, 32, 32))"]
  "*.TwoWayTransformer": ["op(1, 16, 2, 32)(torch.rand(B, 16, 4, 4), torch.rand(B, 16, 4, 4), torch.rand(B, N, 16))"]
  "*.PromptEncoder": ["op(16, (4, 4), (16, 16), 8)((points, torch.ones(B, N)), torch.rand(B, 4), torch.rand(B, 1, 16, 16))"]
  "*.HybridEncoder": ["op([4, 4], 32, 32).eval()([torch.rand(B, 4, 8, 8), torch.rand(B, 4, 4, 4)])"]
  "*.MemEffAttention": ["op(16, 2)(torch.rand(B, N, 16))"]
  "*.MobileViT": ["op('xxs').eval()(torch.rand(1, 3, 64, 64))"]

  "*.draw_line":
    - op(torch.zeros(3, H, W), torch.tensor([0, 0]), torch.tensor([W - 1, H // 2]), torch.ones(3))
  "*.KMeans":
    - op(8, None, tolerance=0.0, max_iterations=10, seed=0).fit(torch.rand(16 * N, 32))
  "*.Rotation90Generator": ["op((-3, 3))(batch_shape)"]
  "*.PolicySequential": ["op(kornia.augmentation.auto.operations.Rotate(initial_probability=0.99), kornia.augmentation.auto.operations.Invert(0.99))(image)"]
  "*.Lambda": ["op(kornia.color.rgb_to_grayscale)(image)"]
  "*.contrib.interp": ["op(torch.rand(N), torch.linspace(0, 1, 8), torch.rand(8))"]
  "*.MKDDescriptor":
    - op(32, whitening=None)(patch)
  "*.RandomCrop": ["op((H // 2, W // 2))(image)", "op((H, W), padding=4, cropping_mode='resample')(image)"]
  "*.RandomTransplantation3D": ["op()(torch.rand(B, 1, 4, H, W), torch.randint(0, 3, (B, 4, H, W)), data_keys=['input', 'mask'])"]
  "*.MotionBlurGenerator, *.MotionBlurGenerator3D": ["op(3, 35.0, 0.5)(batch_shape)"]
  "*.PlanckianJitterGenerator": ["op([0.0, 25.0])(batch_shape)"]
  "*.apply_colormap": ["op(gray, kornia.color.ColorMap('autumn', device=device))"]
  "*.yuv422_to_rgb, *.Yuv422ToRgb": ["op(gray, torch.rand(B, 2, H, W // 2))", "op()(gray, torch.rand(B, 2, H, W // 2))"]
  "*.CombineTensorPatches": ["op((H, W), (H // 2, W // 2), stride=(H // 2, W // 2))(torch.rand(B, 4, 3, H // 2, W // 2))"]
  "*.diamond_square": ["op((B, 1, H, W))"]
  "*.shift_rgb": ["op(image, torch.rand(B), torch.rand(B), torch.rand(B))"]
  "*.zca_mean, *.zca_whiten": ["op(torch.rand(4 * N, 16))"]
  "*.get_motion_kernel2d": ["op(5, angle, torch.zeros(B))"]
  "*.get_motion_kernel3d": ["op(5, torch.rand(B, 3) * 30, torch.zeros(B))"]
  "*.get_spatial_gradient_kernel?d": ["op('diff', 1)"]
  "*.confusion_matrix, *.mean_iou": ["op(torch.randint(0, 4, (B, H, W)), torch.randint(0, 4, (B, H, W)), 4)"]

  # Features, without their weights
  "*.DISK": ["op()(torch.rand(B, 3, H, W), n=64)"]
  "*.extract_patches_simple, *.extract_patches_from_pyramid": ["op(gray, laf)", "op(gray, laf + torch.tensor([0.0, 0.0, -12.0]))"]
  "*.LAFDescriptor": ["op(kornia.feature.SIFTDescriptor(32))(gray, laf)"]
  "*.SIFTFeatureScaleSpace": ["op(64)(torch.rand(1, 1, 2 * H, 2 * W))"]
  "*.match_adalam": ["op(desc1, desc1, (laf)[:1], (laf)[:1])"]
  "*.AdalamFilter": ["op({'device': torch.device(device)}).match_and_filter(torch.rand(16, 2) * 32, torch.rand(16, 2) * 32, torch.rand(16, 32), torch.rand(16, 32), (32, 32), (32, 32), torch.rand(16), torch.rand(16), torch.ones(16), torch.ones(16))"]
  "*.DescriptorMatcherWithSteerer": ["op(kornia.feature.steerers.DiscreteSteerer(torch.eye(32).roll(8, 0)), 4)(desc1, desc1)"]
  "*.ALIKEDFeatures, *.DISKFeatures": ["op(torch.rand(N, 2), desc1, torch.rand(N)).to(device)"]
  "*.sift_describe": ["op(patch, 32)"]
  # At their default thresholds these two find no match in random inputs, and leave nothing to compare.
  "*.match_snn": ["op(desc1, desc1, 0.99)"]
  "*.LoFTR":
    - "op(None).eval()({'image0': torch.rand(1, 1, 32, 32), 'image1': torch.rand(1, 1, 32, 32)})"
    - "op(None, (lambda c: c | {'match_coarse': c['match_coarse'] | {'thr': 0.0, 'border_rm': 0}})(kornia.feature.loftr.loftr.default_cfg)).eval()({'image0': torch.rand(1, 1, 32, 32), 'image1': torch.rand(1, 1, 32, 32)})"
  "*.KeyNet": ["op(False)(gray)"]
  "*.KeyNetDetector": ["op(False, 64)(torch.rand(1, 1, 2 * H, 2 * W))"]
  "*.LAFAffNetShapeEstimator": ["op(False)(laf, gray)"]
  "*.HardNet8": ["op(False)(torch.rand(2, 1, 32, 32))"]
  "*.LightGlue":
    - "op(None, n_layers=1)({'image0': view, 'image1': view})"
  "*.LocalFeatureMatcher":
    - "op(kornia.feature.SIFTFeature(16), kornia.feature.DescriptorMatcher('nn'))({'image0': torch.rand(1, 1, 64, 64), 'image1': torch.rand(1, 1, 64, 64)})"
  "*.deform_conv2d": ["op(image, torch.rand(B, 18, H, W), torch.rand(4, 3, 3, 3), padding=(1, 1))"]
  "*.VisionTransformer": ["op(32, 8, embed_dim=32, depth=1, num_heads=2)(torch.rand(B, 3, 32, 32))"]
  "*.TinyViT": ["op(64, embed_dims=(8, 16, 32, 64), depths=(1, 1, 1, 1), num_heads=(1, 1, 2, 2))(torch.rand(B, 3, 64, 64))"]
  "*.YuNet": ["op('test', False)(torch.rand(B, 3, 2 * H, 2 * W))"]
  "*.ScaleSpaceDetector": ["op(64)(gray)"]

  # Geometry
  "*.center_crop, *.CenterCrop2D": ["op(image, (H // 2, W // 2))", "op((H // 2, W // 2))(image)"]
  "*.average_quaternions": ["op(Quaternion)"]
  "*.RANSAC":
    - op('homography', max_iter=2, batch_size=64)(torch.rand(N, 2) * 32, torch.rand(N, 2) * 32)
    - op('fundamental', max_iter=2, batch_size=64)(torch.rand(N, 2) * 32, torch.rand(N, 2) * 32)
    - op('essential', max_iter=1, batch_size=16)(torch.rand(N, 2), torch.rand(N, 2))
  "*.find_fundamental":
    - op(points, points)
    - op(torch.rand(B, 7, 2), torch.rand(B, 7, 2), method='7POINT')
  "*.find_homography_dlt": ["op(points, points)", "op(points, points, solver='svd')"]
  "*.fit_plane": ["op(kornia.geometry.vector.Vector3(torch.rand(N, 3)))"]
  "*.ImageRegistrator": ["op('similarity', pyramid_levels=2, num_iterations=3).register(torch.rand(1, 1, H, W), torch.rand(1, 1, H, W))"]
  "*.rotate3d": ["op(torch.rand(B, 1, 4, H, W), torch.rand(B) * 30, torch.rand(B) * 30, torch.rand(B) * 30)"]
  "*.StereoCamera":
    - op(torch.eye(3, 4).repeat(B, 1, 1), (torch.eye(3, 4) - torch.eye(3, 4).roll(3, 1) * torch.tensor([[1.0], [0.0], [0.0]])).repeat(B, 1, 1)).reproject_disparity_to_3D(torch.rand(B, H, W, 1) + 1)
  "*.pixel2cam": ["op(depth, pose, torch.rand(B, H, W, 3))"]
  "*.cam2pixel": ["op(torch.rand(B, H, W, 3) + 1, pose)"]
  "*.crop_by_transform_mat3d": ["op(torch.rand(B, 1, 4, H, W), pose, (2, 8, 8))"]
  "*.get_affine_matrix3d": ["op(torch.rand(B, 3), torch.rand(B, 3), torch.ones(B, 3), torch.rand(B, 3))"]
  "*.PinholeCamerasList": ["op([PinholeCamera, PinholeCamera]).get_pinhole(0)"]
  "*.validate_bbox3d": ["op(kornia.geometry.bbox_generator3d(*torch.ones(6, B)))"]
  "*.random_intrinsics": ["op(torch.tensor(0.0), torch.tensor(100.0))"]
  "*.multiply_deg_one_poly": ["op(torch.rand(B, 4), torch.rand(B, 4))"]
  "*.multiply_deg_two_one_poly": ["op(torch.rand(B, 10), torch.rand(B, 4))"]
