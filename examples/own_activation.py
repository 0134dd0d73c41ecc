"""A layer of experts in plain PyTorch, with an activation that no kernel library has."""

import torch
from torch import Tensor, nn

import moefuse


class Experts(nn.Module):
    def __init__(self, hidden: int = 256, width: int = 128, experts: int = 16) -> None:
        super().__init__()
        self.router = nn.Linear(hidden, experts, bias=False)
        self.gate_up = nn.Parameter(torch.randn(experts, 2 * width, hidden) / hidden**0.5)
        self.down = nn.Parameter(torch.randn(experts, hidden, width) / width**0.5)

    def forward(self, x: Tensor) -> Tensor:
        weights, ids = self.router(x).softmax(-1).topk(2)
        gate, up = (self.gate_up[ids] @ x[:, None, :, None]).squeeze(-1).chunk(2, -1)
        activated = torch.where(gate > 0, gate.tanh(), 0.1 * gate) * up
        outputs = (self.down[ids] @ activated[..., None]).squeeze(-1)
        return (outputs * weights[..., None]).sum(1)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layer, x = Experts().to(device), torch.randn(8, 256, device=device)
    with torch.no_grad():
        print(moefuse.explain(layer, x))
        torch.testing.assert_close(torch.compile(layer, backend="moefuse")(x), layer(x))
    print("\nThe compiled layer matches eager.")
