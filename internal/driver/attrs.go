package driver

// DeviceAttrs are a device's identity, limits and features.
type DeviceAttrs struct {
	Name     string
	Software bool
	// Transport is "InfiniBand" (which includes RoCE) or "iWARP".
	Transport        string
	GUID             uint64
	VendorID, PartID uint32
	Firmware         string
	Ports            int
	Limits           Limits
	Features         Features
}

// Limits are the largest values that a device accepts.
type Limits struct {
	PDs, Regions, Windows, CQs, QPs, SRQs, AddressHandles int

	RegionSize    uint64
	RegionBuffers int // buffers joined into one region
	CQSize        int
	QueueDepth    int
	SGEs          int
	Inline        int
	SRQDepth      int
	ReadDepth     int // reads and atomics in flight on one QP
	MessageSize   int

	MulticastGroups, MulticastQPs int // per device; per group
	KeyNesting                    int
}

// Features say what a device can do beyond RC sends, writes and reads.
type Features struct {
	Atomics, UC, UD, Multicast, SRQ bool
	WindowsType1, WindowsType2      bool
	Reregister                      bool
	ChosenAddress, ChosenKey        bool
	ResizeCQ, Timestamps            bool
	Drain                           bool
	PooledQueues                    bool
	IndirectKeys, Crypto, Signature bool
}

// PortAttrs describe a port.
type PortAttrs struct {
	State     PortState
	LinkLayer LinkLayer
	// MTU and MaxMTU are in bytes.
	MTU, MaxMTU int
	LID         uint16
}

// A GIDEntry is one row of a port's GID table.
type GIDEntry struct {
	Index     int
	GID       GID
	Type      GIDType
	Interface string
}

// QPAttrs are a QP's modifiable attributes, in the encodings of the C verbs
// except for PathMTU, which is in bytes.
type QPAttrs struct {
	State     QPState
	Access    Access
	PKeyIndex uint16
	Port      uint8
	QKey      uint32
	Address   Address
	PathMTU   int
	DestQPN   uint32
	RecvPSN   uint32
	SendPSN   uint32
	// ReadDepth bounds the reads and atomics that this QP has in flight, and
	// ResponderDepth those that it accepts.
	ReadDepth, ResponderDepth uint8
	// Timeout is n in 4.096 µs × 2^n; 0 waits for ever.
	Timeout    uint8
	RetryCount uint8
	// RNRRetry of 7 retries for ever.
	RNRRetry    uint8
	MinRNRTimer uint8
	// NotifyDrained asks for EventSQDrained on the way to StateSQD.
	NotifyDrained bool
	// Draining is set by Query while a QP in StateSQD has requests in flight.
	Draining bool
}

// A QPMask says which attributes a Modify sets.
type QPMask uint32

// The attributes, with the values of enum ibv_qp_attr_mask.
const (
	MaskState          QPMask = 1 << 0
	MaskCurState       QPMask = 1 << 1
	MaskNotifyDrained  QPMask = 1 << 2
	MaskAccess         QPMask = 1 << 3
	MaskPKeyIndex      QPMask = 1 << 4
	MaskPort           QPMask = 1 << 5
	MaskQKey           QPMask = 1 << 6
	MaskAddress        QPMask = 1 << 7
	MaskPathMTU        QPMask = 1 << 8
	MaskTimeout        QPMask = 1 << 9
	MaskRetryCount     QPMask = 1 << 10
	MaskRNRRetry       QPMask = 1 << 11
	MaskRecvPSN        QPMask = 1 << 12
	MaskReadDepth      QPMask = 1 << 13
	MaskAltPath        QPMask = 1 << 14
	MaskMinRNRTimer    QPMask = 1 << 15
	MaskSendPSN        QPMask = 1 << 16
	MaskResponderDepth QPMask = 1 << 17
	MaskPathMigState   QPMask = 1 << 18
	MaskCaps           QPMask = 1 << 19
	MaskDestQPN        QPMask = 1 << 20
)
