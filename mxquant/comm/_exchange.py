"""The algorithms of the collectives: what each encodes, sends and adds up. The caller checks the arguments."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from mxquant.comm._channel import Channel, CpuChannel, Job, Work
from mxquant.comm._codecs import Codec, saturate
from mxquant.ops.seeds import for_stream

# An all-reduce works on this many values at a time, so that one segment is encoded while another travels.
_CPU_SEGMENT, _DEVICE_SEGMENT = 1 << 20, 1 << 26


def pad(x: Tensor, multiple: int) -> Tensor:
    """Pad a flat tensor with copies of its last value. Zeros could widen the value range of the last row."""
    missing = -len(x) % multiple
    return torch.cat([x, x[-1:].expand(missing)]) if missing else x


class Exchange:
    """Runs one collective, encoding with a codec and transferring through a channel."""

    def __init__(self, codec: Codec, group: dist.ProcessGroup, device: torch.device) -> None:
        self.codec, self.row_dim = codec, codec.row_dim
        self.channel = CpuChannel(group) if device.type == "cpu" else Channel(group)
        self.rank, self.size = self.channel.rank, self.channel.size
        # Each rank reduces `shard_size` values of a segment, which is a whole number of rows.
        segment = _CPU_SEGMENT if device.type == "cpu" else _DEVICE_SEGMENT
        self.shard_size = max(1, segment // (self.size * self.row_dim)) * self.row_dim
        # The seed is drawn on the caller's thread, so that a seeded run is repeatable.
        self._seed, self._draws = codec._draw_seed(device), 0

    def run(
        self, name: str, job: Job, tensors: list[Tensor], sent: list[int], received: list[int], async_op: bool
    ) -> Work | None:
        """Start `job` by `Channel.start`. Return its handle if `async_op`, and otherwise wait for it."""
        tensors = tensors if self._seed is None else [*tensors, self._seed]
        work = self.channel.start(job, tensors, f"{name} with {self.codec}", sent, received, async_op)
        if async_op:
            return work
        work.wait()
        return None

    def _encode(self, x: Tensor) -> Tensor:
        seed = self._seed
        if seed is not None:
            seed = for_stream(seed, self._draws * self.size + self.rank)
            self._draws += 1
        return self.codec._encode_rows(x.reshape(-1, self.row_dim), seed).reshape(-1)

    def _decode(self, q: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.codec._decode_rows(q.view(-1, self.codec._width(self.row_dim)), self.row_dim, dtype).view(-1)

    def _padded(self, sizes: Sequence[int]) -> list[int]:
        return [size + -size % self.row_dim for size in sizes]

    def _send(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """An all-to-all of pieces that are each padded to whole rows. Returns the received pieces, still encoded."""
        x = x.reshape(-1)
        if self._padded(sent) != sent:
            x = torch.cat([pad(piece, self.row_dim) for piece in x.split(sent)])
        lengths = [[self.codec.calc_quantized_size(n) for n in self._padded(sizes)] for sizes in (sent, received)]
        return self.channel.all_to_all(self._encode(x), *lengths)()

    def _receive(self, q: Tensor, received: list[int], out: Tensor) -> None:
        values, padded = self._decode(q, out.dtype), self._padded(received)
        if padded != received:
            values = torch.cat([piece[:size] for piece, size in zip(values.split(padded), received, strict=True)])
        out.copy_(values.view(out.shape))

    def _sum(self, q: Tensor, average: bool) -> Tensor:
        """The float32 sum, in rank order, of equally long pieces from all ranks."""
        total, *others = self._decode(q).tensor_split(self.size)
        for other in others:
            total += other
        return total.div_(self.size) if average else total

    def all_to_all(self, out: Tensor, x: Tensor, sent: list[int], received: list[int]) -> None:
        self._receive(self._send(x, sent, received), received, out)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        q = self.channel.all_gather(self._encode(pad(x.reshape(-1), self.row_dim)))()
        self._receive(q, [x.numel()] * self.size, out)

    def reduce_scatter(self, out: Tensor, x: Tensor, average: bool) -> None:
        sizes = [out.numel()] * self.size
        total = self._sum(self._send(x, sizes, sizes), average)[: out.numel()].view(out.shape)
        out.copy_(total if out.dtype == total.dtype else saturate(total, out.dtype, total))

    def all_reduce(self, segments: Sequence[Tensor], average: bool, errors: Sequence[Tensor] = ()) -> None:
        """Reduce segments in place. Each rank adds up its shard of a segment, and all decode that sum from its bytes.

        `errors` receive the error of this rank's two roundings. Segments must then be [ranks, whole rows].
        """
        scattered, gathered = [], []
        for index, segment in enumerate(segments):
            x = pad(segment.reshape(-1), self.size * self.row_dim)
            q = self._encode(x)
            lengths = [len(q) // self.size] * self.size
            scattered.append(self.channel.all_to_all(q, lengths, lengths))
            if errors:
                torch.sub(segment, self._decode(q).view(segment.shape), out=errors[index])
        for index, wait in enumerate(scattered):
            total = self._sum(wait(), average)
            q = self._encode(total)
            gathered.append(self.channel.all_gather(q))
            if errors:
                errors[index][self.rank].add_(total.sub_(self._decode(q)), alpha=self.size if average else 1)
        for segment, wait in zip(segments, gathered, strict=True):
            segment.copy_(self._decode(wait(), segment.dtype)[: segment.numel()].view(segment.shape))
