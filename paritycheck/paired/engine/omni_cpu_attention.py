"""vLLM-Omni's SDPA attention on the CPU platform. It is a file apart, since importing it asks for the platform."""

from vllm_omni.diffusion.attention.backends.sdpa import SDPABackend, SDPAImpl


class Attention(SDPAImpl):
    # The engine picks a method by its own platforms' names. CUDA's is plain torch.
    forward = SDPAImpl.forward_cuda


class Backend(SDPABackend):
    @staticmethod
    def get_impl_cls() -> type:
        return Attention
