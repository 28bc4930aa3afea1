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
  "PinholeCamera": ["kornia.geometry.PinholeCamera(pose, pose, torch.full((B,), H), torch.full((B,), W))"]
  "Quaternion": ["kornia.geometry.quaternion.Quaternion(quaternion)"]
  "So2": ["kornia.geometry.liegroup.So2(torch.randn(B, dtype=torch.complex64))"]
  "So3": ["kornia.geometry.liegroup.So3(Quaternion)"]
  "Vector2": ["kornia.geometry.vector.Vector2(torch.rand(B, 2))"]
  "Vector3": ["kornia.geometry.vector.Vector3(torch.rand(B, 3) + 1)"]

recipes:
  "*.draw_line":
    - op(torch.zeros(3, H, W), torch.tensor([0, 0]), torch.tensor([W - 1, H // 2]), torch.ones(3))
  "*.KMeans":
    - op(8, None, tolerance=0.0, max_iterations=10, seed=0).fit(torch.rand(16 * N, 32))
  "*.MKDDescriptor":
    - op(32, whitening=None)(patch)
