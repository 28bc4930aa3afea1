# What a tensor argument is, and a value that people really have for it. docs/settings.md says how
# they are used.

# One scene, so that the arguments of a call agree with each other: two cameras a metre apart see
# N points that are 3 to 500 metres away. A reproducer shows only the lines that it needs, and only
# once. So each name begins with `real_`, and no line draws from torch's own generator.
scene:
  real_K: torch.tensor([[800.0, 0, 640], [0, 800, 360], [0, 0, 1]])
  real_R: torch.tensor([[0, -0.03, 0.1], [0.03, 0, -0.02], [-0.1, 0.02, 0]]).matrix_exp()
  real_t: torch.tensor([[-1.0], [0.1], [0.05]])
  real_E: torch.linalg.cross(real_t.expand(3, 3), real_R, dim=0)
  real_pose: torch.cat([torch.cat([real_R, real_t], 1), torch.eye(4)[3:]])
  real_pixels: torch.rand(N, 2, generator=torch.Generator().manual_seed(0)) * torch.tensor([1280, 720])
  real_rays: torch.cat([real_pixels, torch.ones(N, 1)], 1) @ real_K.inverse().T
  real_points: real_rays * torch.logspace(0.5, 2.7, N)[:, None]
  real_seen: (real_points @ real_R.T + real_t.T) @ real_K.T
  real_matches: real_seen[:, :2] / real_seen[:, 2:] + real_pixels.sin() / 2

# An image that is black and flat above one long edge. Below, it fades from bright to dark, so that
# the edge goes on as a weak contour.
photo: >-
  (torch.arange({height})[:, None] - {height} // 2 + 0.5).clamp(0, 1) * torch.logspace(0, -2.5, {width})
  * (0.98 + 0.02 * torch.rand({shape}))

# The first role that fits an argument is its role.
#   is:         the value in words, for the issue
#   names:      patterns of the parameter's name
#   documented: or words in its description
#   values:     by the last sizes of the argument, over whose other axes the value is repeated. N is
#               the number of points, and * is any shape. `own` keeps the call's value.
#   geometry:   the op gives coordinates or matrices, in which half a pixel matters
#   position:   it lies in the call's image, if there is one, and so is moved only with that
#   label:      it is given, so nobody differentiates by it
roles:
  - is: labels
    names: label, labels, *_labels, target, targets, mask, masks, *_mask, gt_*, *_gt
    label: true
    values: { "*": own }

  - is: the intrinsics of a 1280×720 camera with a focal length of 800
    names: K, K?, new_K, intrinsics, *camera_matrix*
    geometry: true
    values: { "3 3": real_K, "4 4": "torch.block_diag(real_K, torch.eye(1))" }
  - is: the parameters of a 1280×720 camera with a focal length of 800
    names: params
    geometry: true
    values:
      "4": torch.tensor([800.0, 800, 640, 360])
      "8": torch.tensor([800.0, 800, 640, 360, -0.02, 0.01, 0, 0])
  - is: the 14 distortion coefficients of a real lens
    names: dist, dist_coeffs, distortion*
    geometry: true
    values: { "4": "torch.tensor([-0.1, 0.02, *[0.001] * 10, 0.01, 0.01])" }
  - is: the projection matrix of a camera with a focal length of 800
    names: P1
    geometry: true
    values: { "3 4": "real_K @ torch.eye(3, 4)" }
  - is: the projection matrix of a camera that has moved by a metre
    names: P, P2, projection*
    geometry: true
    values: { "3 4": "real_K @ real_pose[:3]" }
  - is: a rotation by 6 degrees
    names: R, R?, rmat, rotation, rotation_matrix
    geometry: true
    values: { "3 3": real_R }
  - is: a translation by a metre
    names: t, t?, tvec
    geometry: true
    values: { "3 1": real_t }
  - is: the essential matrix of two cameras a metre apart
    names: E, E_mat, essential*
    geometry: true
    values: { "3 3": real_E }
  - is: the fundamental matrix of two cameras a metre apart
    names: F, Fm, F_mat, fundamental*
    geometry: true
    # Its scale is free. With this one, float16 holds each entry.
    values: { "3 3": "real_K.inverse().T @ real_E @ real_K.inverse() * 800**2" }
  - is: a camera's pose
    names: pose, extrinsics*, T, trans_??, src_trans_dst
    geometry: true
    values: { "4 4": real_pose }
  - is: a homography between two 1280×720 views
    names: H, M, homography, transform, trans_*, *pix_trans*
    geometry: true
    position: true
    values: { "3 3": "real_K @ real_R @ real_K.inverse()" }
  - is: a rotation
    names: quaternion, qvec, wxyz, axis_angle
    geometry: true
    values: { "*": own }

  - is: normalized image coordinates
    names: "*norm*, *z1*, *canonical*"
    documented: normali[sz]ed|\[-1, ?1\]
    geometry: true
    values: { "N 2": "real_rays[:, :2]" }
  - is: where a second camera sees those points, in pixels
    names: points2, points_2, pts2, kp2, kpts2, keypoints2, x2, points_dst, dst_points
    geometry: true
    position: true
    values: { "N 2": real_matches }
  - is: pixels of a 1280×720 image
    names: "*point*, pts*, kp?, kpts*, x1, xy, uv, coords, *coordinates, center"
    geometry: true
    position: true
    values: { "N 2": real_pixels }
  - is: points that are 3 to 500 metres from the camera
    names: "*point*, pts*, xyz, X, cam_coords*"
    geometry: true
    values: { "N 3": real_points }
  - is: boxes in the pixels of a large image
    names: box, boxes, boxes_?, bbox*, *_boxes, src_box
    geometry: true
    position: true
    values: { "N 4": "torch.cat([real_pixels, real_pixels * 1.4 + 20], 1)", "*": "({own}) * 41.3" }
  - is: local frames in the pixels of a 1280×720 image
    names: laf, LAF, lafs*, laf?
    geometry: true
    position: true
    values: { "N 2 3": "torch.cat([20 * real_R[:2, :2].expand(N, 2, 2), real_pixels[..., None]], 2)" }
  - is: depths of up to 80 metres
    names: depth, depth_*, *_depth
    geometry: true
    values: { "*": "1 + 79 * torch.rand({shape})" }

  - is: descriptors of up to 100, as SIFT's, each of which occurs twice
    names: desc?, descriptors*
    values:
      "*": >-
        100 * torch.rand({shape}, generator=torch.Generator().manual_seed(0))[..., torch.arange({height}) // 2, :]
  - is: the logits of a confident model
    names: logits, *_logits
    documented: \blogits\b
    values: { "*": "10 * torch.randn({shape})" }
