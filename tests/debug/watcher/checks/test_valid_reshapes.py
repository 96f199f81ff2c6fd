import torch
import torch.nn.functional as F
from torch import nn

from tests.debug.watcher.programs import classify, dense, embedded, heads, maps, valid


@valid
def test_attention_in_its_usual_spellings(b, t, d):
    x = embedded(b, t, d)
    q, k, v = dense(x, 3 * d).view(b, t, 3, 2, -1).permute(2, 0, 3, 1, 4)
    classify(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).reshape(b, t, d))
    x = embedded(b, t, d)
    q, k, v = dense(x, 3 * d).view(b, t, 2, -1).transpose(1, 2).chunk(3, -1)
    classify(x + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
    x = embedded(t, b, d)
    q = dense(x).view(t, b * 2, -1).transpose(0, 1)
    mixed = torch.bmm(torch.bmm(q, q.mT).softmax(-1), q)
    classify(x + dense(mixed.transpose(0, 1).reshape(t, b, d)))
    q = torch.cat(embedded(b, t, d).split(d // 2, 2), 0)
    classify(torch.cat(((q @ q.mT).softmax(2) @ q).split(b, 0), 2))


@valid
def test_grouped_linear_and_channel_attention(b, t, d):
    x = embedded(b, t, d)
    q, k = heads(x, 4), heads(dense(x, d // 2), 2)
    wide = k[:, :, None].expand(-1, -1, 2, -1, -1).reshape(b, 4, t, -1)
    mixed = (q @ wide.mT).softmax(-1) @ wide + F.scaled_dot_product_attention(
        q, k, k, enable_gqa=True
    )
    summary = torch.einsum("bhtd,bhte->bhde", q.softmax(2), q)
    mixed = mixed + q.softmax(-1) @ summary + ((q.mT @ q).softmax(-1) @ q.mT).mT
    classify(mixed.transpose(1, 2).reshape(b, t, d))


@valid
def test_attention_over_a_feature_map(b, t, d):
    x = maps(b, d, t)
    q = x.view(b * 2, d // 2, t * t)
    weights = torch.einsum("bct,bcs->bts", q, q).softmax(-1)
    y = x + torch.einsum("bts,bcs->bct", weights, q).reshape(b, d, t, t)
    flat = y.flatten(2)
    y = y + torch.bmm(flat, torch.bmm(flat.mT, flat).softmax(1)).view_as(y)
    classify(nn.Conv2d(d, d, 1)(y).mean((2, 3)))


@valid
def test_group_statistics(b, t, d):
    x = maps(b, d, t)
    for groups in (2, 4):
        grouped = x.view(b, groups, -1)
        normal = (grouped - grouped.mean(-1, keepdim=True)) / grouped.std(-1, keepdim=True)
        nn.Conv2d(d, 2, 1)(normal.view_as(x) + x)
        dense(grouped.mean(-1))
        nn.Conv2d(d // groups, 2, 1)(x.view(b * groups, -1, t, t))
    nn.Conv2d(b * d, b * d, 1, groups=b)(x.view(1, b * d, t, t)).view(b, d, t, t) + x


@valid
def test_channel_and_pixel_shuffles(b, t, d):
    x = maps(b, d, t)
    for _ in range(2):
        x = x.view(b, 2, -1, t, t).transpose(1, 2).reshape(b, d, t, t)
    up = x.view(b, -1, 2, 2, t, t).permute(0, 1, 4, 2, 5, 3).reshape(b, -1, 2 * t, 2 * t)
    nn.Conv2d(d // 4, 2, 3)(up + F.pixel_shuffle(x, 2))
    down = up.view(b, -1, t, 2, t, 2).permute(0, 1, 3, 5, 2, 4).reshape(b, d, t, t)
    nn.Conv2d(d, 2, 1)(down + x)
    dense(up.view(b, -1, 2, t, 2, t).permute(0, 2, 4, 1, 3, 5).reshape(b, 4, -1))
    nn.Conv2d(d, 2, 1)(
        x[:, :, :, None, :, None].expand(-1, -1, t, 2, t, 2).reshape(b, d, 2 * t, -1)
    )
    nn.Conv2d(d, 2, 1)(up.view(b, -1, t, 2, t, 2).mean((3, 5)).repeat(1, 4, 1, 1))


@valid
def test_patches_and_windows_there_and_back(b, t, d):
    image = torch.randn(b, 3, 2 * t, 2 * t)
    patches = image.view(b, 3, t, 2, t, 2).permute(0, 2, 4, 3, 5, 1).reshape(b, t * t, 12)
    tokens = dense(patches, d)
    windows = tokens.view(b, 1, t, 1, t, d).transpose(2, 3).reshape(-1, t * t, d)
    grid = F.scaled_dot_product_attention(windows, windows, windows).view(b, t, t, d)
    grid = grid.repeat(1, 2, 2, 1)
    windows = grid.view(b, t, 2, t, 2, d).transpose(2, 3).reshape(-1, 2, 2, d).view(-1, 4, d)
    windows = F.scaled_dot_product_attention(windows, windows, windows)
    dense(grid + windows.view(b, t, t, 2, 2, d).transpose(2, 3).reshape(grid.shape))
    back = torch.einsum("nhwpqc->nchpwq", dense(tokens, 12).view(b, t, t, 2, 2, 3))
    F.mse_loss(back.reshape(image.shape), image)
    dense(F.unfold(image, 2, stride=2).mT)
    dense(image.unfold(2, 2, 2).unfold(3, 2, 2).reshape(b, 3, -1, 4).transpose(1, 2).flatten(2))


@valid
def test_stacked_frames_and_chunks(b, t, d):
    x = embedded(b, 2 * t, d)
    classify(nn.GRU(2 * d, 3, batch_first=True)(x.view(b, t, 2 * d))[0])
    x = embedded(b, 2 * t, d)
    for chunks in (x.view(b * t, 2, d), x.view(b * 2, t, d)):
        mixed = F.scaled_dot_product_attention(chunks, chunks, chunks)
        dense(x + mixed.view(b, 2 * t, d))
    classify(x.view(b * t, 2, d).mean(1))


@valid
def test_flattening_for_a_layer(b, t, d):
    classify(maps(b, d, t).view(b, -1))
    classify(embedded(b, t, d).flatten(1))
    nn.GRU(d * t, 2)(maps(b, d, t).view(b, d * t, t).permute(2, 0, 1))
    nn.GRU(t, 2, batch_first=True)(torch.randn(b, 1, t, t).view(b, t, t))
    nn.ConvTranspose2d(d, 1, 2)(dense(torch.randn(b, 3), d * t * t).view(b, d, t, t))
    nn.Conv2d(1, 2, 1)(torch.randn(b, t * d).view(b, 1, t, d))
    F.mse_loss(dense(torch.randn(b, 3), t * d).view(b, t, d), torch.randn(b, t, d))
    dense(maps(b, 2 * d, t).view(b, 2, d, t, t).permute(0, 1, 3, 4, 2).reshape(b, -1, d))
    dense(torch.arange(1.0 * b * t * d).view(b, t, d))


@valid
def test_all_pairs_by_repeating(b, t, d):
    x = dense(torch.randn(t, d))
    dense(torch.cat([x.repeat(t, 1), x.repeat_interleave(t, 0)], 1))
    (x.repeat(t, 1) - x.repeat_interleave(t, 0)).sum()
    labels = torch.randint(d, (t,))
    F.cross_entropy(x.repeat(b, 1), labels.repeat(b))
    F.cross_entropy(torch.cat([x, x]), labels.repeat(2))
    F.cross_entropy(torch.stack([x, x], 1).flatten(0, 1), labels.repeat_interleave(2))


@valid
def test_skewed_relative_attention(b, t, d):
    q = heads(embedded(b, t, d))
    relative = q @ nn.Parameter(torch.randn(d // 2, t))
    skewed = F.pad(relative, (1, 0)).view(b, 2, t + 1, t)[:, :, 1:]
    dense((q @ q.mT + skewed).softmax(-1) @ q)
    relative = F.pad(q @ dense(torch.randn(2 * t - 1, d), d // 2).T, (1, 0))
    shifted = relative.view(b, 2, 2 * t, t)[:, :, 1:].view(b, 2, t, 2 * t - 1)[..., :t]
    classify((q @ q.mT + shifted).softmax(-1) @ q)


@valid
def test_both_sides_of_a_loss_reshaped_alike(b, t, d):
    F.mse_loss(maps(b, d, t).view(b, -1, 4), torch.randn(b, d, t, t).view(b, -1, 4))
    F.l1_loss(embedded(b, t, d).view(b, d, t), torch.randn(b, t, d).view(b, d, t))


@valid
def test_rows_moved_by_index_into_another_order(b, t, d):
    x = embedded(b, t, d).flatten(0, 1)
    rows = (torch.arange(t) * b + torch.arange(b)[:, None]).flatten()
    nn.GRU(d, 2)(torch.empty_like(x).index_copy(0, rows, x).view(t, b, d))
    nn.GRU(d, 2)(x[rows.argsort()].view(t, b, d))


@valid
def test_several_boxes_or_labels_for_each_position(b, t, d):
    for anchors in (2, t):
        boxes = maps(b, anchors * 4, 2, 4).permute(0, 2, 3, 1).reshape(b, -1, 4)
        F.l1_loss(boxes, torch.randn(boxes.shape))
    logits = dense(embedded(b, t, d), 3 * t).view(-1, t)
    F.cross_entropy(logits, torch.randint(t, logits.shape[:1]))
