package keys

// A Fault is the cause of a refusal. There is one value for each cause, and nil is success.
type Fault struct{ Reason string }

// Why an access is refused.
var (
	faultUnknown   = &Fault{"unknown key"}
	faultStale     = &Fault{"the key's tag is stale"}
	faultFree      = &Fault{"the key is not bound or configured"}
	faultPD        = &Fault{"the key belongs to another PD"}
	faultQP        = &Fault{"the key is bound to another QP"}
	faultRight     = &Fault{"the key lacks the right"}
	faultRange     = &Fault{"the range is outside the key"}
	faultMemory    = &Fault{"the memory is not mapped, or is read-only"}
	faultAtomic    = &Fault{"an atomic needs eight contiguous, untransformed bytes"}
	faultChanged   = &Fault{"the key changed during the transfer"}
	faultInnerKey  = &Fault{"an entry names a key that is unknown, free, or of another PD or QP"}
	faultInnerKind = &Fault{"an entry names a key that transforms"}
	faultInner     = &Fault{"an entry is beyond the range or rights of its key"}
	faultRevoked   = &Fault{"the region behind the key is closed"}
	faultNesting   = &Fault{"keys are nested too deeply"}
	faultNoCrypto  = &Fault{"the crypto key has no cipher configured"}
	faultDEK       = &Fault{"the DEK is unknown or of another PD"}
	faultKeyTag    = &Fault{"the key tag is not the DEK's"}
	faultPSV       = &Fault{"the PSV is unknown or of another PD"}
	faultDataLen   = &Fault{"the signature's data size does not match the key's length"}
	faultLength    = &Fault{"the cipher's block size forbids this length"}
	faultStart     = &Fault{"data must enter the key at the start of a block"}
	faultUnsigned  = &Fault{"the message ended before its signature"}
)

// Why a change to a key is refused.
var (
	faultMalformed  = &Fault{"malformed WQE"}
	faultFixed      = &Fault{"the key cannot be changed this way"}
	faultNotFree    = &Fault{"the key is already bound or configured"}
	faultCapacity   = &Fault{"more entries or transforms than the key was made for"}
	faultBindRegion = &Fault{"the region is unknown, closed, zero-based or of another PD"}
	faultBindRight  = &Fault{"the region does not allow this bind"}
	faultBindRange  = &Fault{"the window is outside its region"}
)
