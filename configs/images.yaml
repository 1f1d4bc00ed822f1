# The best way with images that the machine can afford. A fit on images uses it without being asked,
# unless a backbone or a method is named. It brings in "frozen" on a CPU and "fine_tune" on a GPU.
model:
  backbone: vit_small_patch14_dinov2.lvd142m
