from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DATA_TYPE_BF16: DataType
DATA_TYPE_BOOL: DataType
DATA_TYPE_F16: DataType
DATA_TYPE_F32: DataType
DATA_TYPE_FP8: DataType
DATA_TYPE_I32: DataType
DATA_TYPE_I64: DataType
DATA_TYPE_INT8: DataType
DATA_TYPE_UNSPECIFIED: DataType
DESCRIPTOR: _descriptor.FileDescriptor
MAPPING_AUTO: Mapping
MAPPING_BLOCK_FIRST: Mapping
MAPPING_HEAD_FIRST: Mapping
MAPPING_SWIZZLED_BLOCK_FIRST: Mapping
MAPPING_SWIZZLED_HEAD_FIRST: Mapping
PAGE_OWNER_CALLER: PageOwner
PAGE_OWNER_SERVER: PageOwner
PAGE_OWNER_UNSPECIFIED: PageOwner
PRECISION_EXACT: Precision
PRECISION_FP8: Precision
PRECISION_INT8: Precision
STATIONARY_AUTO: Stationary
STATIONARY_INPUT: Stationary
STATIONARY_WEIGHT: Stationary
STEP_PHASE_CHECK: StepPhase
STEP_PHASE_PART: StepPhase
STEP_PHASE_RESERVE: StepPhase
STEP_PHASE_WHOLE: StepPhase

class AttendRequest(_message.Message):
    __slots__ = ["k", "options", "placement", "q", "regions", "sequences", "v", "v_dim_in_k"]
    K_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    Q_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    V_DIM_IN_K_FIELD_NUMBER: _ClassVar[int]
    V_FIELD_NUMBER: _ClassVar[int]
    k: Tensor
    options: AttentionOptions
    placement: Placement
    q: Tensor
    regions: RegionUse
    sequences: _containers.RepeatedCompositeFieldContainer[Sequence]
    v: Tensor
    v_dim_in_k: int
    def __init__(self, q: _Optional[_Union[Tensor, _Mapping]] = ..., k: _Optional[_Union[Tensor, _Mapping]] = ..., v: _Optional[_Union[Tensor, _Mapping]] = ..., v_dim_in_k: _Optional[int] = ..., sequences: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ..., options: _Optional[_Union[AttentionOptions, _Mapping]] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ..., regions: _Optional[_Union[RegionUse, _Mapping]] = ...) -> None: ...

class AttendResponse(_message.Message):
    __slots__ = ["execution", "lse", "out"]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    LSE_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    execution: Execution
    lse: Tensor
    out: Tensor
    def __init__(self, out: _Optional[_Union[Tensor, _Mapping]] = ..., lse: _Optional[_Union[Tensor, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ...) -> None: ...

class AttentionOptions(_message.Message):
    __slots__ = ["alibi_slopes", "batch_invariant", "causal", "chunk", "precision", "scale", "sinks", "softcap", "window_left", "window_right"]
    ALIBI_SLOPES_FIELD_NUMBER: _ClassVar[int]
    BATCH_INVARIANT_FIELD_NUMBER: _ClassVar[int]
    CAUSAL_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SINKS_FIELD_NUMBER: _ClassVar[int]
    SOFTCAP_FIELD_NUMBER: _ClassVar[int]
    WINDOW_LEFT_FIELD_NUMBER: _ClassVar[int]
    WINDOW_RIGHT_FIELD_NUMBER: _ClassVar[int]
    alibi_slopes: _containers.RepeatedScalarFieldContainer[float]
    batch_invariant: bool
    causal: bool
    chunk: int
    precision: Precision
    scale: float
    sinks: _containers.RepeatedScalarFieldContainer[float]
    softcap: float
    window_left: int
    window_right: int
    def __init__(self, scale: _Optional[float] = ..., causal: bool = ..., window_left: _Optional[int] = ..., window_right: _Optional[int] = ..., chunk: _Optional[int] = ..., softcap: _Optional[float] = ..., alibi_slopes: _Optional[_Iterable[float]] = ..., sinks: _Optional[_Iterable[float]] = ..., precision: _Optional[_Union[Precision, str]] = ..., batch_invariant: bool = ...) -> None: ...

class BeginUploadRequest(_message.Message):
    __slots__ = ["idle_seconds", "lease", "request_id", "spec"]
    IDLE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    idle_seconds: float
    lease: int
    request_id: int
    spec: WeightSpec
    def __init__(self, lease: _Optional[int] = ..., spec: _Optional[_Union[WeightSpec, _Mapping]] = ..., request_id: _Optional[int] = ..., idle_seconds: _Optional[float] = ...) -> None: ...

class CacheDomain(_message.Message):
    __slots__ = ["cache_bytes", "workers"]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    cache_bytes: int
    workers: int
    def __init__(self, workers: _Optional[int] = ..., cache_bytes: _Optional[int] = ...) -> None: ...

class Candidate(_message.Message):
    __slots__ = ["kernel_us", "setting"]
    KERNEL_US_FIELD_NUMBER: _ClassVar[int]
    SETTING_FIELD_NUMBER: _ClassVar[int]
    kernel_us: float
    setting: Setting
    def __init__(self, setting: _Optional[_Union[Setting, _Mapping]] = ..., kernel_us: _Optional[float] = ...) -> None: ...

class CloseLeaseRequest(_message.Message):
    __slots__ = ["lease"]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: int
    def __init__(self, lease: _Optional[int] = ...) -> None: ...

class CloseLeaseResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class CopyPagesRequest(_message.Message):
    __slots__ = ["group", "order", "pool", "sources", "targets"]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TARGETS_FIELD_NUMBER: _ClassVar[int]
    group: int
    order: WriteOrder
    pool: int
    sources: _containers.RepeatedScalarFieldContainer[int]
    targets: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, pool: _Optional[int] = ..., group: _Optional[int] = ..., sources: _Optional[_Iterable[int]] = ..., targets: _Optional[_Iterable[int]] = ..., order: _Optional[_Union[WriteOrder, _Mapping]] = ...) -> None: ...

class CopyPagesResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class CreatePoolRequest(_message.Message):
    __slots__ = ["lease", "request_id", "spec"]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    lease: int
    request_id: int
    spec: PoolSpec
    def __init__(self, lease: _Optional[int] = ..., spec: _Optional[_Union[PoolSpec, _Mapping]] = ..., request_id: _Optional[int] = ...) -> None: ...

class CreateSequencesRequest(_message.Message):
    __slots__ = ["count", "lease", "pool", "request_id"]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    count: int
    lease: int
    pool: int
    request_id: int
    def __init__(self, lease: _Optional[int] = ..., pool: _Optional[int] = ..., count: _Optional[int] = ..., request_id: _Optional[int] = ...) -> None: ...

class CudaIpc(_message.Message):
    __slots__ = ["device", "event_handle", "memory_handle", "offset"]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    EVENT_HANDLE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_HANDLE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    device: str
    event_handle: bytes
    memory_handle: bytes
    offset: int
    def __init__(self, device: _Optional[str] = ..., memory_handle: _Optional[bytes] = ..., offset: _Optional[int] = ..., event_handle: _Optional[bytes] = ...) -> None: ...

class DeletePoolRequest(_message.Message):
    __slots__ = ["pool"]
    POOL_FIELD_NUMBER: _ClassVar[int]
    pool: int
    def __init__(self, pool: _Optional[int] = ...) -> None: ...

class DeletePoolResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Device(_message.Message):
    __slots__ = ["caveat", "kernels", "l2_model_reason", "max_pool_bytes", "max_weight_bytes", "memory_bytes", "model", "name", "pool_bytes", "projection_kernels", "topology", "tuned_classes", "uuid", "weight_bytes"]
    CAVEAT_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    L2_MODEL_REASON_FIELD_NUMBER: _ClassVar[int]
    MAX_POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    POOL_BYTES_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_KERNELS_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    TUNED_CLASSES_FIELD_NUMBER: _ClassVar[int]
    UUID_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    caveat: str
    kernels: _containers.RepeatedCompositeFieldContainer[Kernel]
    l2_model_reason: str
    max_pool_bytes: int
    max_weight_bytes: int
    memory_bytes: int
    model: str
    name: str
    pool_bytes: int
    projection_kernels: _containers.RepeatedCompositeFieldContainer[Kernel]
    topology: Topology
    tuned_classes: int
    uuid: str
    weight_bytes: int
    def __init__(self, name: _Optional[str] = ..., model: _Optional[str] = ..., memory_bytes: _Optional[int] = ..., topology: _Optional[_Union[Topology, _Mapping]] = ..., kernels: _Optional[_Iterable[_Union[Kernel, _Mapping]]] = ..., uuid: _Optional[str] = ..., pool_bytes: _Optional[int] = ..., max_pool_bytes: _Optional[int] = ..., tuned_classes: _Optional[int] = ..., projection_kernels: _Optional[_Iterable[_Union[Kernel, _Mapping]]] = ..., weight_bytes: _Optional[int] = ..., max_weight_bytes: _Optional[int] = ..., caveat: _Optional[str] = ..., l2_model_reason: _Optional[str] = ...) -> None: ...

class DomainPlan(_message.Message):
    __slots__ = ["cost_share", "head_count", "heads", "items", "modelled_l2_hit_rate"]
    COST_SHARE_FIELD_NUMBER: _ClassVar[int]
    HEADS_FIELD_NUMBER: _ClassVar[int]
    HEAD_COUNT_FIELD_NUMBER: _ClassVar[int]
    ITEMS_FIELD_NUMBER: _ClassVar[int]
    MODELLED_L2_HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    cost_share: float
    head_count: int
    heads: _containers.RepeatedCompositeFieldContainer[HeadRange]
    items: int
    modelled_l2_hit_rate: float
    def __init__(self, items: _Optional[int] = ..., cost_share: _Optional[float] = ..., head_count: _Optional[int] = ..., heads: _Optional[_Iterable[_Union[HeadRange, _Mapping]]] = ..., modelled_l2_hit_rate: _Optional[float] = ...) -> None: ...

class Execution(_message.Message):
    __slots__ = ["batched_calls", "copy_us", "device", "kernel", "kernel_us", "plan_us", "precision", "projections", "queue_us"]
    BATCHED_CALLS_FIELD_NUMBER: _ClassVar[int]
    COPY_US_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    KERNEL_US_FIELD_NUMBER: _ClassVar[int]
    PLAN_US_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    PROJECTIONS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_US_FIELD_NUMBER: _ClassVar[int]
    batched_calls: int
    copy_us: float
    device: str
    kernel: str
    kernel_us: float
    plan_us: float
    precision: Precision
    projections: _containers.RepeatedCompositeFieldContainer[ProjectionSchedule]
    queue_us: float
    def __init__(self, device: _Optional[str] = ..., kernel: _Optional[str] = ..., precision: _Optional[_Union[Precision, str]] = ..., queue_us: _Optional[float] = ..., plan_us: _Optional[float] = ..., copy_us: _Optional[float] = ..., kernel_us: _Optional[float] = ..., batched_calls: _Optional[int] = ..., projections: _Optional[_Iterable[_Union[ProjectionSchedule, _Mapping]]] = ...) -> None: ...

class ExplainPlanRequest(_message.Message):
    __slots__ = ["dtype", "key_dim", "kv_heads", "options", "placement", "q_heads", "sequences", "topology", "value_dim"]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KEY_DIM_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    Q_HEADS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    VALUE_DIM_FIELD_NUMBER: _ClassVar[int]
    dtype: DataType
    key_dim: int
    kv_heads: int
    options: AttentionOptions
    placement: Placement
    q_heads: int
    sequences: _containers.RepeatedCompositeFieldContainer[Sequence]
    topology: str
    value_dim: int
    def __init__(self, topology: _Optional[str] = ..., dtype: _Optional[_Union[DataType, str]] = ..., q_heads: _Optional[int] = ..., kv_heads: _Optional[int] = ..., key_dim: _Optional[int] = ..., value_dim: _Optional[int] = ..., sequences: _Optional[_Iterable[_Union[Sequence, _Mapping]]] = ..., options: _Optional[_Union[AttentionOptions, _Mapping]] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ...) -> None: ...

class ExplainPlanResponse(_message.Message):
    __slots__ = ["alternatives", "device", "kernel", "plan", "tile_keys", "tile_rows", "topology"]
    ALTERNATIVES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    TILE_KEYS_FIELD_NUMBER: _ClassVar[int]
    TILE_ROWS_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    alternatives: _containers.RepeatedCompositeFieldContainer[MappingPlan]
    device: str
    kernel: str
    plan: MappingPlan
    tile_keys: int
    tile_rows: int
    topology: Topology
    def __init__(self, device: _Optional[str] = ..., kernel: _Optional[str] = ..., topology: _Optional[_Union[Topology, _Mapping]] = ..., tile_rows: _Optional[int] = ..., tile_keys: _Optional[int] = ..., plan: _Optional[_Union[MappingPlan, _Mapping]] = ..., alternatives: _Optional[_Iterable[_Union[MappingPlan, _Mapping]]] = ...) -> None: ...

class ExplainProjectionRequest(_message.Message):
    __slots__ = ["cache_bytes", "dtype", "inputs", "options", "outputs", "tile", "tokens", "topology"]
    CACHE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    TILE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    cache_bytes: int
    dtype: DataType
    inputs: int
    options: ProjectionOptions
    outputs: int
    tile: int
    tokens: int
    topology: str
    def __init__(self, topology: _Optional[str] = ..., dtype: _Optional[_Union[DataType, str]] = ..., tokens: _Optional[int] = ..., inputs: _Optional[int] = ..., outputs: _Optional[int] = ..., options: _Optional[_Union[ProjectionOptions, _Mapping]] = ..., tile: _Optional[int] = ..., cache_bytes: _Optional[int] = ...) -> None: ...

class ExplainProjectionResponse(_message.Message):
    __slots__ = ["adaptive", "device", "domains", "input_stationary", "no_reuse", "schedule", "topology", "weight_stationary"]
    ADAPTIVE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DOMAINS_FIELD_NUMBER: _ClassVar[int]
    INPUT_STATIONARY_FIELD_NUMBER: _ClassVar[int]
    NO_REUSE_FIELD_NUMBER: _ClassVar[int]
    SCHEDULE_FIELD_NUMBER: _ClassVar[int]
    TOPOLOGY_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_STATIONARY_FIELD_NUMBER: _ClassVar[int]
    adaptive: ProjectionTraffic
    device: str
    domains: _containers.RepeatedCompositeFieldContainer[ProjectionDomain]
    input_stationary: ProjectionTraffic
    no_reuse: ProjectionTraffic
    schedule: ProjectionSchedule
    topology: Topology
    weight_stationary: ProjectionTraffic
    def __init__(self, device: _Optional[str] = ..., topology: _Optional[_Union[Topology, _Mapping]] = ..., schedule: _Optional[_Union[ProjectionSchedule, _Mapping]] = ..., domains: _Optional[_Iterable[_Union[ProjectionDomain, _Mapping]]] = ..., no_reuse: _Optional[_Union[ProjectionTraffic, _Mapping]] = ..., input_stationary: _Optional[_Union[ProjectionTraffic, _Mapping]] = ..., weight_stationary: _Optional[_Union[ProjectionTraffic, _Mapping]] = ..., adaptive: _Optional[_Union[ProjectionTraffic, _Mapping]] = ...) -> None: ...

class FenceRegionRequest(_message.Message):
    __slots__ = ["generation", "region"]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    generation: int
    region: int
    def __init__(self, region: _Optional[int] = ..., generation: _Optional[int] = ...) -> None: ...

class FenceRegionResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class FinishUploadRequest(_message.Message):
    __slots__ = ["crc32", "weight"]
    CRC32_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    crc32: int
    weight: int
    def __init__(self, weight: _Optional[int] = ..., crc32: _Optional[int] = ...) -> None: ...

class ForkSequencesRequest(_message.Message):
    __slots__ = ["lease", "parents", "request_id"]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PARENTS_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    lease: int
    parents: _containers.RepeatedScalarFieldContainer[int]
    request_id: int
    def __init__(self, lease: _Optional[int] = ..., parents: _Optional[_Iterable[int]] = ..., request_id: _Optional[int] = ...) -> None: ...

class FusedStep(_message.Message):
    __slots__ = ["hidden", "interleaved", "k_norm", "norm_epsilon", "out_weight", "projection_kernel", "q_norm", "qkv_weight", "rotary", "stationary"]
    HIDDEN_FIELD_NUMBER: _ClassVar[int]
    INTERLEAVED_FIELD_NUMBER: _ClassVar[int]
    K_NORM_FIELD_NUMBER: _ClassVar[int]
    NORM_EPSILON_FIELD_NUMBER: _ClassVar[int]
    OUT_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_KERNEL_FIELD_NUMBER: _ClassVar[int]
    QKV_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    Q_NORM_FIELD_NUMBER: _ClassVar[int]
    ROTARY_FIELD_NUMBER: _ClassVar[int]
    STATIONARY_FIELD_NUMBER: _ClassVar[int]
    hidden: Tensor
    interleaved: bool
    k_norm: int
    norm_epsilon: float
    out_weight: int
    projection_kernel: str
    q_norm: int
    qkv_weight: int
    rotary: int
    stationary: Stationary
    def __init__(self, hidden: _Optional[_Union[Tensor, _Mapping]] = ..., qkv_weight: _Optional[int] = ..., out_weight: _Optional[int] = ..., q_norm: _Optional[int] = ..., k_norm: _Optional[int] = ..., norm_epsilon: _Optional[float] = ..., rotary: _Optional[int] = ..., interleaved: bool = ..., projection_kernel: _Optional[str] = ..., stationary: _Optional[_Union[Stationary, str]] = ...) -> None: ...

class GetStatusRequest(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class GetStatusResponse(_message.Message):
    __slots__ = ["devices", "draining", "epoch", "identity", "limits", "queue_bytes", "regions", "version"]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    IDENTITY_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    QUEUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    draining: bool
    epoch: int
    identity: Identity
    limits: Limits
    queue_bytes: int
    regions: Regions
    version: str
    def __init__(self, version: _Optional[str] = ..., epoch: _Optional[int] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., queue_bytes: _Optional[int] = ..., regions: _Optional[_Union[Regions, _Mapping]] = ..., identity: _Optional[_Union[Identity, _Mapping]] = ..., draining: bool = ...) -> None: ...

class GroupTables(_message.Message):
    __slots__ = ["block_table", "group", "slots"]
    BLOCK_TABLE_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    block_table: Tensor
    group: int
    slots: Tensor
    def __init__(self, group: _Optional[int] = ..., block_table: _Optional[_Union[Tensor, _Mapping]] = ..., slots: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class HeadRange(_message.Message):
    __slots__ = ["first", "last", "step"]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    first: int
    last: int
    step: int
    def __init__(self, first: _Optional[int] = ..., last: _Optional[int] = ..., step: _Optional[int] = ...) -> None: ...

class Identity(_message.Message):
    __slots__ = ["bytes", "max_bytes", "name"]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    max_bytes: int
    name: str
    def __init__(self, name: _Optional[str] = ..., bytes: _Optional[int] = ..., max_bytes: _Optional[int] = ...) -> None: ...

class InspectPoolRequest(_message.Message):
    __slots__ = ["pool"]
    POOL_FIELD_NUMBER: _ClassVar[int]
    pool: int
    def __init__(self, pool: _Optional[int] = ...) -> None: ...

class InspectSequencesRequest(_message.Message):
    __slots__ = ["sequences"]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sequences: _Optional[_Iterable[int]] = ...) -> None: ...

class InspectSequencesResponse(_message.Message):
    __slots__ = ["sequences"]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedCompositeFieldContainer[SequenceState]
    def __init__(self, sequences: _Optional[_Iterable[_Union[SequenceState, _Mapping]]] = ...) -> None: ...

class Kernel(_message.Message):
    __slots__ = ["disabled_reason", "enabled", "name"]
    DISABLED_REASON_FIELD_NUMBER: _ClassVar[int]
    ENABLED_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    disabled_reason: str
    enabled: bool
    name: str
    def __init__(self, name: _Optional[str] = ..., enabled: bool = ..., disabled_reason: _Optional[str] = ...) -> None: ...

class LayerGroup(_message.Message):
    __slots__ = ["key_dim", "key_scales", "kv_heads", "layers", "page_size", "pages", "rewind_tokens", "v_in_k", "value_dim", "value_scales", "window_left"]
    KEY_DIM_FIELD_NUMBER: _ClassVar[int]
    KEY_SCALES_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    REWIND_TOKENS_FIELD_NUMBER: _ClassVar[int]
    VALUE_DIM_FIELD_NUMBER: _ClassVar[int]
    VALUE_SCALES_FIELD_NUMBER: _ClassVar[int]
    V_IN_K_FIELD_NUMBER: _ClassVar[int]
    WINDOW_LEFT_FIELD_NUMBER: _ClassVar[int]
    key_dim: int
    key_scales: _containers.RepeatedScalarFieldContainer[float]
    kv_heads: int
    layers: _containers.RepeatedScalarFieldContainer[int]
    page_size: int
    pages: int
    rewind_tokens: int
    v_in_k: bool
    value_dim: int
    value_scales: _containers.RepeatedScalarFieldContainer[float]
    window_left: int
    def __init__(self, layers: _Optional[_Iterable[int]] = ..., kv_heads: _Optional[int] = ..., key_dim: _Optional[int] = ..., value_dim: _Optional[int] = ..., v_in_k: bool = ..., page_size: _Optional[int] = ..., pages: _Optional[int] = ..., window_left: _Optional[int] = ..., rewind_tokens: _Optional[int] = ..., key_scales: _Optional[_Iterable[float]] = ..., value_scales: _Optional[_Iterable[float]] = ...) -> None: ...

class Lease(_message.Message):
    __slots__ = ["lease", "region_key", "ttl_seconds"]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    REGION_KEY_FIELD_NUMBER: _ClassVar[int]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    lease: int
    region_key: bytes
    ttl_seconds: float
    def __init__(self, lease: _Optional[int] = ..., ttl_seconds: _Optional[float] = ..., region_key: _Optional[bytes] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ["max_call_gflop", "max_elements", "max_features", "max_fields", "max_head_dim", "max_heads", "max_layers", "max_leases", "max_live_sequences", "max_message_bytes", "max_pools", "max_queue_bytes", "max_rank", "max_regions", "max_sequences", "max_streams", "max_table_entries", "max_tokens", "max_weights", "max_work_items"]
    MAX_CALL_GFLOP_FIELD_NUMBER: _ClassVar[int]
    MAX_ELEMENTS_FIELD_NUMBER: _ClassVar[int]
    MAX_FEATURES_FIELD_NUMBER: _ClassVar[int]
    MAX_FIELDS_FIELD_NUMBER: _ClassVar[int]
    MAX_HEADS_FIELD_NUMBER: _ClassVar[int]
    MAX_HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    MAX_LAYERS_FIELD_NUMBER: _ClassVar[int]
    MAX_LEASES_FIELD_NUMBER: _ClassVar[int]
    MAX_LIVE_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    MAX_MESSAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_POOLS_FIELD_NUMBER: _ClassVar[int]
    MAX_QUEUE_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_RANK_FIELD_NUMBER: _ClassVar[int]
    MAX_REGIONS_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    MAX_STREAMS_FIELD_NUMBER: _ClassVar[int]
    MAX_TABLE_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    MAX_WORK_ITEMS_FIELD_NUMBER: _ClassVar[int]
    max_call_gflop: int
    max_elements: int
    max_features: int
    max_fields: int
    max_head_dim: int
    max_heads: int
    max_layers: int
    max_leases: int
    max_live_sequences: int
    max_message_bytes: int
    max_pools: int
    max_queue_bytes: int
    max_rank: int
    max_regions: int
    max_sequences: int
    max_streams: int
    max_table_entries: int
    max_tokens: int
    max_weights: int
    max_work_items: int
    def __init__(self, max_message_bytes: _Optional[int] = ..., max_queue_bytes: _Optional[int] = ..., max_sequences: _Optional[int] = ..., max_heads: _Optional[int] = ..., max_head_dim: _Optional[int] = ..., max_features: _Optional[int] = ..., max_rank: _Optional[int] = ..., max_elements: _Optional[int] = ..., max_tokens: _Optional[int] = ..., max_table_entries: _Optional[int] = ..., max_fields: _Optional[int] = ..., max_work_items: _Optional[int] = ..., max_call_gflop: _Optional[int] = ..., max_streams: _Optional[int] = ..., max_leases: _Optional[int] = ..., max_pools: _Optional[int] = ..., max_live_sequences: _Optional[int] = ..., max_weights: _Optional[int] = ..., max_regions: _Optional[int] = ..., max_layers: _Optional[int] = ...) -> None: ...

class MappingPlan(_message.Message):
    __slots__ = ["domains", "mapping", "modelled_l2_hit_rate", "modelled_miss_bytes"]
    DOMAINS_FIELD_NUMBER: _ClassVar[int]
    MAPPING_FIELD_NUMBER: _ClassVar[int]
    MODELLED_L2_HIT_RATE_FIELD_NUMBER: _ClassVar[int]
    MODELLED_MISS_BYTES_FIELD_NUMBER: _ClassVar[int]
    domains: _containers.RepeatedCompositeFieldContainer[DomainPlan]
    mapping: Mapping
    modelled_l2_hit_rate: float
    modelled_miss_bytes: float
    def __init__(self, mapping: _Optional[_Union[Mapping, str]] = ..., domains: _Optional[_Iterable[_Union[DomainPlan, _Mapping]]] = ..., modelled_l2_hit_rate: _Optional[float] = ..., modelled_miss_bytes: _Optional[float] = ...) -> None: ...

class OpenLeaseRequest(_message.Message):
    __slots__ = ["ttl_seconds"]
    TTL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ttl_seconds: float
    def __init__(self, ttl_seconds: _Optional[float] = ...) -> None: ...

class Placement(_message.Message):
    __slots__ = ["device", "kernel", "mapping"]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    MAPPING_FIELD_NUMBER: _ClassVar[int]
    device: str
    kernel: str
    mapping: Mapping
    def __init__(self, device: _Optional[str] = ..., kernel: _Optional[str] = ..., mapping: _Optional[_Union[Mapping, str]] = ...) -> None: ...

class Pool(_message.Message):
    __slots__ = ["bytes", "free_pages", "pool", "sequences", "spec"]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    FREE_PAGES_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    free_pages: _containers.RepeatedScalarFieldContainer[int]
    pool: int
    sequences: int
    spec: PoolSpec
    def __init__(self, pool: _Optional[int] = ..., spec: _Optional[_Union[PoolSpec, _Mapping]] = ..., bytes: _Optional[int] = ..., free_pages: _Optional[_Iterable[int]] = ..., sequences: _Optional[int] = ...) -> None: ...

class PoolSpec(_message.Message):
    __slots__ = ["device", "dtype", "groups", "owner"]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    device: str
    dtype: DataType
    groups: _containers.RepeatedCompositeFieldContainer[LayerGroup]
    owner: PageOwner
    def __init__(self, owner: _Optional[_Union[PageOwner, str]] = ..., dtype: _Optional[_Union[DataType, str]] = ..., groups: _Optional[_Iterable[_Union[LayerGroup, _Mapping]]] = ..., device: _Optional[str] = ...) -> None: ...

class ProjectRequest(_message.Message):
    __slots__ = ["bias", "inline_weight", "options", "regions", "weight", "x"]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    INLINE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    bias: Tensor
    inline_weight: Tensor
    options: ProjectionOptions
    regions: RegionUse
    weight: int
    x: Tensor
    def __init__(self, x: _Optional[_Union[Tensor, _Mapping]] = ..., weight: _Optional[int] = ..., inline_weight: _Optional[_Union[Tensor, _Mapping]] = ..., bias: _Optional[_Union[Tensor, _Mapping]] = ..., options: _Optional[_Union[ProjectionOptions, _Mapping]] = ..., regions: _Optional[_Union[RegionUse, _Mapping]] = ...) -> None: ...

class ProjectResponse(_message.Message):
    __slots__ = ["execution", "y"]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    execution: Execution
    y: Tensor
    def __init__(self, y: _Optional[_Union[Tensor, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ...) -> None: ...

class ProjectionDomain(_message.Message):
    __slots__ = ["blocks", "tiles"]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TILES_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    tiles: int
    def __init__(self, tiles: _Optional[int] = ..., blocks: _Optional[int] = ...) -> None: ...

class ProjectionOptions(_message.Message):
    __slots__ = ["batch_invariant", "device", "kernel", "precision", "stationary"]
    BATCH_INVARIANT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    STATIONARY_FIELD_NUMBER: _ClassVar[int]
    batch_invariant: bool
    device: str
    kernel: str
    precision: Precision
    stationary: Stationary
    def __init__(self, device: _Optional[str] = ..., kernel: _Optional[str] = ..., stationary: _Optional[_Union[Stationary, str]] = ..., batch_invariant: bool = ..., precision: _Optional[_Union[Precision, str]] = ...) -> None: ...

class ProjectionSchedule(_message.Message):
    __slots__ = ["block", "kernel", "stationary", "tile_outputs", "tile_tokens"]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    STATIONARY_FIELD_NUMBER: _ClassVar[int]
    TILE_OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    TILE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    block: int
    kernel: str
    stationary: Stationary
    tile_outputs: int
    tile_tokens: int
    def __init__(self, kernel: _Optional[str] = ..., stationary: _Optional[_Union[Stationary, str]] = ..., tile_tokens: _Optional[int] = ..., tile_outputs: _Optional[int] = ..., block: _Optional[int] = ...) -> None: ...

class ProjectionTraffic(_message.Message):
    __slots__ = ["input_bytes", "output_bytes", "weight_bytes"]
    INPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    input_bytes: float
    output_bytes: float
    weight_bytes: float
    def __init__(self, input_bytes: _Optional[float] = ..., weight_bytes: _Optional[float] = ..., output_bytes: _Optional[float] = ...) -> None: ...

class ReadPagesRequest(_message.Message):
    __slots__ = ["layer", "pages", "pool"]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    layer: int
    pages: _containers.RepeatedScalarFieldContainer[int]
    pool: int
    def __init__(self, pool: _Optional[int] = ..., layer: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ...) -> None: ...

class ReadPagesResponse(_message.Message):
    __slots__ = ["k", "v"]
    K_FIELD_NUMBER: _ClassVar[int]
    V_FIELD_NUMBER: _ClassVar[int]
    k: Tensor
    v: Tensor
    def __init__(self, k: _Optional[_Union[Tensor, _Mapping]] = ..., v: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Region(_message.Message):
    __slots__ = ["region", "size"]
    REGION_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    region: int
    size: int
    def __init__(self, region: _Optional[int] = ..., size: _Optional[int] = ...) -> None: ...

class RegionSlice(_message.Message):
    __slots__ = ["generation", "offset", "region", "size"]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    generation: int
    offset: int
    region: int
    size: int
    def __init__(self, region: _Optional[int] = ..., offset: _Optional[int] = ..., size: _Optional[int] = ..., generation: _Optional[int] = ...) -> None: ...

class RegionSocketReply(_message.Message):
    __slots__ = ["code", "message", "region"]
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    REGION_FIELD_NUMBER: _ClassVar[int]
    code: int
    message: str
    region: Region
    def __init__(self, code: _Optional[int] = ..., message: _Optional[str] = ..., region: _Optional[_Union[Region, _Mapping]] = ...) -> None: ...

class RegionUse(_message.Message):
    __slots__ = ["await_event_of", "lse", "out"]
    AWAIT_EVENT_OF_FIELD_NUMBER: _ClassVar[int]
    LSE_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    await_event_of: int
    lse: RegionSlice
    out: RegionSlice
    def __init__(self, out: _Optional[_Union[RegionSlice, _Mapping]] = ..., lse: _Optional[_Union[RegionSlice, _Mapping]] = ..., await_event_of: _Optional[int] = ...) -> None: ...

class Regions(_message.Message):
    __slots__ = ["gpu", "same_user_socket", "socket"]
    GPU_FIELD_NUMBER: _ClassVar[int]
    SAME_USER_SOCKET_FIELD_NUMBER: _ClassVar[int]
    SOCKET_FIELD_NUMBER: _ClassVar[int]
    gpu: bool
    same_user_socket: str
    socket: str
    def __init__(self, socket: _Optional[str] = ..., gpu: bool = ..., same_user_socket: _Optional[str] = ...) -> None: ...

class RegisterRegionRequest(_message.Message):
    __slots__ = ["cuda", "lease", "region_key", "request_id", "size"]
    CUDA_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    REGION_KEY_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    cuda: CudaIpc
    lease: int
    region_key: bytes
    request_id: int
    size: int
    def __init__(self, lease: _Optional[int] = ..., size: _Optional[int] = ..., cuda: _Optional[_Union[CudaIpc, _Mapping]] = ..., request_id: _Optional[int] = ..., region_key: _Optional[bytes] = ...) -> None: ...

class ReleaseSequencesRequest(_message.Message):
    __slots__ = ["sequences"]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sequences: _Optional[_Iterable[int]] = ...) -> None: ...

class ReleaseSequencesResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class ReleaseWeightsRequest(_message.Message):
    __slots__ = ["weights"]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    weights: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, weights: _Optional[_Iterable[int]] = ...) -> None: ...

class ReleaseWeightsResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class RenewLeaseRequest(_message.Message):
    __slots__ = ["lease"]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    lease: int
    def __init__(self, lease: _Optional[int] = ...) -> None: ...

class Sequence(_message.Message):
    __slots__ = ["key_position", "keys", "mask", "queries", "query_position"]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    KEY_POSITION_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    QUERY_POSITION_FIELD_NUMBER: _ClassVar[int]
    key_position: int
    keys: int
    mask: Tensor
    queries: int
    query_position: int
    def __init__(self, queries: _Optional[int] = ..., keys: _Optional[int] = ..., query_position: _Optional[int] = ..., key_position: _Optional[int] = ..., mask: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class SequenceHandles(_message.Message):
    __slots__ = ["sequences"]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    sequences: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sequences: _Optional[_Iterable[int]] = ...) -> None: ...

class SequenceState(_message.Message):
    __slots__ = ["lengths", "pages", "write_number"]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    WRITE_NUMBER_FIELD_NUMBER: _ClassVar[int]
    lengths: _containers.RepeatedScalarFieldContainer[int]
    pages: _containers.RepeatedScalarFieldContainer[int]
    write_number: int
    def __init__(self, lengths: _Optional[_Iterable[int]] = ..., pages: _Optional[_Iterable[int]] = ..., write_number: _Optional[int] = ...) -> None: ...

class Setting(_message.Message):
    __slots__ = ["kernel", "mapping", "split_keys", "stationary", "tile_rows"]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    MAPPING_FIELD_NUMBER: _ClassVar[int]
    SPLIT_KEYS_FIELD_NUMBER: _ClassVar[int]
    STATIONARY_FIELD_NUMBER: _ClassVar[int]
    TILE_ROWS_FIELD_NUMBER: _ClassVar[int]
    kernel: str
    mapping: Mapping
    split_keys: int
    stationary: Stationary
    tile_rows: int
    def __init__(self, kernel: _Optional[str] = ..., tile_rows: _Optional[int] = ..., split_keys: _Optional[int] = ..., mapping: _Optional[_Union[Mapping, str]] = ..., stationary: _Optional[_Union[Stationary, str]] = ...) -> None: ...

class StepBatch(_message.Message):
    __slots__ = ["phase", "placement", "pool", "positions", "sequences", "tables"]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    phase: StepPhase
    placement: Placement
    pool: int
    positions: Tensor
    sequences: _containers.RepeatedCompositeFieldContainer[StepSequence]
    tables: _containers.RepeatedCompositeFieldContainer[GroupTables]
    def __init__(self, pool: _Optional[int] = ..., sequences: _Optional[_Iterable[_Union[StepSequence, _Mapping]]] = ..., tables: _Optional[_Iterable[_Union[GroupTables, _Mapping]]] = ..., placement: _Optional[_Union[Placement, _Mapping]] = ..., positions: _Optional[_Union[Tensor, _Mapping]] = ..., phase: _Optional[_Union[StepPhase, str]] = ...) -> None: ...

class StepRequest(_message.Message):
    __slots__ = ["batch", "fused", "k", "layer", "options", "order", "q", "regions", "v", "want_lse"]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    FUSED_FIELD_NUMBER: _ClassVar[int]
    K_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    Q_FIELD_NUMBER: _ClassVar[int]
    REGIONS_FIELD_NUMBER: _ClassVar[int]
    V_FIELD_NUMBER: _ClassVar[int]
    WANT_LSE_FIELD_NUMBER: _ClassVar[int]
    batch: StepBatch
    fused: FusedStep
    k: Tensor
    layer: int
    options: AttentionOptions
    order: WriteOrder
    q: Tensor
    regions: RegionUse
    v: Tensor
    want_lse: bool
    def __init__(self, batch: _Optional[_Union[StepBatch, _Mapping]] = ..., layer: _Optional[int] = ..., q: _Optional[_Union[Tensor, _Mapping]] = ..., k: _Optional[_Union[Tensor, _Mapping]] = ..., v: _Optional[_Union[Tensor, _Mapping]] = ..., options: _Optional[_Union[AttentionOptions, _Mapping]] = ..., order: _Optional[_Union[WriteOrder, _Mapping]] = ..., want_lse: bool = ..., regions: _Optional[_Union[RegionUse, _Mapping]] = ..., fused: _Optional[_Union[FusedStep, _Mapping]] = ...) -> None: ...

class StepResponse(_message.Message):
    __slots__ = ["execution", "lse", "out"]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    LSE_FIELD_NUMBER: _ClassVar[int]
    OUT_FIELD_NUMBER: _ClassVar[int]
    execution: Execution
    lse: Tensor
    out: Tensor
    def __init__(self, out: _Optional[_Union[Tensor, _Mapping]] = ..., lse: _Optional[_Union[Tensor, _Mapping]] = ..., execution: _Optional[_Union[Execution, _Mapping]] = ...) -> None: ...

class StepSequence(_message.Message):
    __slots__ = ["appended", "keys", "mask", "position", "queries", "query_position", "sequence"]
    APPENDED_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    MASK_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    QUERY_POSITION_FIELD_NUMBER: _ClassVar[int]
    SEQUENCE_FIELD_NUMBER: _ClassVar[int]
    appended: int
    keys: int
    mask: Tensor
    position: int
    queries: int
    query_position: int
    sequence: int
    def __init__(self, queries: _Optional[int] = ..., keys: _Optional[int] = ..., sequence: _Optional[int] = ..., position: _Optional[int] = ..., appended: _Optional[int] = ..., query_position: _Optional[int] = ..., mask: _Optional[_Union[Tensor, _Mapping]] = ...) -> None: ...

class Tensor(_message.Message):
    __slots__ = ["data", "dtype", "shape", "slice"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    SLICE_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    dtype: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    slice: RegionSlice
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., data: _Optional[bytes] = ..., slice: _Optional[_Union[RegionSlice, _Mapping]] = ...) -> None: ...

class Topology(_message.Message):
    __slots__ = ["domain_kind", "domains"]
    DOMAINS_FIELD_NUMBER: _ClassVar[int]
    DOMAIN_KIND_FIELD_NUMBER: _ClassVar[int]
    domain_kind: str
    domains: _containers.RepeatedCompositeFieldContainer[CacheDomain]
    def __init__(self, domain_kind: _Optional[str] = ..., domains: _Optional[_Iterable[_Union[CacheDomain, _Mapping]]] = ...) -> None: ...

class TruncateSequencesRequest(_message.Message):
    __slots__ = ["layer", "lengths", "order", "sequences"]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    LENGTHS_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    layer: int
    lengths: _containers.RepeatedScalarFieldContainer[int]
    order: WriteOrder
    sequences: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, sequences: _Optional[_Iterable[int]] = ..., lengths: _Optional[_Iterable[int]] = ..., order: _Optional[_Union[WriteOrder, _Mapping]] = ..., layer: _Optional[int] = ...) -> None: ...

class TruncateSequencesResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class TuneRequest(_message.Message):
    __slots__ = ["batch", "kv_dtype", "page_size", "projection"]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    KV_DTYPE_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PROJECTION_FIELD_NUMBER: _ClassVar[int]
    batch: ExplainPlanRequest
    kv_dtype: DataType
    page_size: int
    projection: ExplainProjectionRequest
    def __init__(self, batch: _Optional[_Union[ExplainPlanRequest, _Mapping]] = ..., page_size: _Optional[int] = ..., kv_dtype: _Optional[_Union[DataType, str]] = ..., projection: _Optional[_Union[ExplainProjectionRequest, _Mapping]] = ...) -> None: ...

class TuneResponse(_message.Message):
    __slots__ = ["candidates", "tuning"]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    TUNING_FIELD_NUMBER: _ClassVar[int]
    candidates: _containers.RepeatedCompositeFieldContainer[Candidate]
    tuning: Tuning
    def __init__(self, tuning: _Optional[_Union[Tuning, _Mapping]] = ..., candidates: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ...) -> None: ...

class TunedClass(_message.Message):
    __slots__ = ["device_model", "setting", "shape_class", "workers"]
    DEVICE_MODEL_FIELD_NUMBER: _ClassVar[int]
    SETTING_FIELD_NUMBER: _ClassVar[int]
    SHAPE_CLASS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    device_model: str
    setting: Setting
    shape_class: str
    workers: int
    def __init__(self, device_model: _Optional[str] = ..., workers: _Optional[int] = ..., shape_class: _Optional[str] = ..., setting: _Optional[_Union[Setting, _Mapping]] = ...) -> None: ...

class Tuning(_message.Message):
    __slots__ = ["classes", "version"]
    CLASSES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    classes: _containers.RepeatedCompositeFieldContainer[TunedClass]
    version: int
    def __init__(self, version: _Optional[int] = ..., classes: _Optional[_Iterable[_Union[TunedClass, _Mapping]]] = ...) -> None: ...

class UnregisterRegionRequest(_message.Message):
    __slots__ = ["region"]
    REGION_FIELD_NUMBER: _ClassVar[int]
    region: int
    def __init__(self, region: _Optional[int] = ...) -> None: ...

class UnregisterRegionResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class UploadChunkRequest(_message.Message):
    __slots__ = ["data", "offset", "weight"]
    DATA_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    offset: int
    weight: int
    def __init__(self, weight: _Optional[int] = ..., offset: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class UploadChunkResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class Weight(_message.Message):
    __slots__ = ["bytes", "spec", "weight"]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SPEC_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    bytes: int
    spec: WeightSpec
    weight: int
    def __init__(self, weight: _Optional[int] = ..., spec: _Optional[_Union[WeightSpec, _Mapping]] = ..., bytes: _Optional[int] = ...) -> None: ...

class WeightSpec(_message.Message):
    __slots__ = ["bias", "device", "dtype", "shape", "table"]
    BIAS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    bias: bool
    device: str
    dtype: DataType
    shape: _containers.RepeatedScalarFieldContainer[int]
    table: bool
    def __init__(self, dtype: _Optional[_Union[DataType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., bias: bool = ..., table: bool = ..., device: _Optional[str] = ...) -> None: ...

class WriteOrder(_message.Message):
    __slots__ = ["number", "writer"]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    number: int
    writer: int
    def __init__(self, number: _Optional[int] = ..., writer: _Optional[int] = ...) -> None: ...

class WritePagesRequest(_message.Message):
    __slots__ = ["k", "layer", "order", "pages", "pool", "v"]
    K_FIELD_NUMBER: _ClassVar[int]
    LAYER_FIELD_NUMBER: _ClassVar[int]
    ORDER_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    V_FIELD_NUMBER: _ClassVar[int]
    k: Tensor
    layer: int
    order: WriteOrder
    pages: _containers.RepeatedScalarFieldContainer[int]
    pool: int
    v: Tensor
    def __init__(self, pool: _Optional[int] = ..., layer: _Optional[int] = ..., pages: _Optional[_Iterable[int]] = ..., k: _Optional[_Union[Tensor, _Mapping]] = ..., v: _Optional[_Union[Tensor, _Mapping]] = ..., order: _Optional[_Union[WriteOrder, _Mapping]] = ...) -> None: ...

class WritePagesResponse(_message.Message):
    __slots__ = []
    def __init__(self) -> None: ...

class DataType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Precision(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Mapping(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class Stationary(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class PageOwner(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []

class StepPhase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = []
