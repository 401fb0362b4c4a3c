package driver

// Counters are the totals of a QP or a device since it was made.
type Counters struct {
	BytesSent     uint64 `json:"bytes_sent"`
	BytesReceived uint64 `json:"bytes_received"`
	// OneCopyBytes is the part of both that moved without packets.
	OneCopyBytes    uint64 `json:"one_copy_bytes"`
	PacketsSent     uint64 `json:"packets_sent"`
	PacketsReceived uint64 `json:"packets_received"`
	// Requests were posted to send queues by Doorbells calls.
	Requests  uint64 `json:"requests"`
	Doorbells uint64 `json:"doorbells"`
	// Resends counts packets sent again.
	Resends      uint64 `json:"resends"`
	Timeouts     uint64 `json:"timeouts"`
	CNPsSent     uint64 `json:"cnps_sent"`
	CNPsReceived uint64 `json:"cnps_received"`
	NAKsSent     NAKs   `json:"naks_sent"`
	NAKsReceived NAKs   `json:"naks_received"`
	Drops        Drops  `json:"drops"`
}

// NAKs counts negative acknowledgements by cause.
type NAKs struct {
	Sequence       uint64 `json:"sequence"`
	NotReady       uint64 `json:"not_ready"`
	InvalidRequest uint64 `json:"invalid_request"`
	Access         uint64 `json:"access"`
	Operation      uint64 `json:"operation"`
}

// Drops counts discarded packets by cause.
type Drops struct {
	Malformed  uint64 `json:"malformed"`
	BadICRC    uint64 `json:"bad_icrc"`
	UnknownQP  uint64 `json:"unknown_qp"`
	WrongPeer  uint64 `json:"wrong_peer"`
	WrongState uint64 `json:"wrong_state"`
	WrongQKey  uint64 `json:"wrong_qkey"`
	NoReceive  uint64 `json:"no_receive"`
	OutOfOrder uint64 `json:"out_of_order"`
	Duplicate  uint64 `json:"duplicate"`
	// Refused counts unreliable packets that broke a key or a length.
	Refused uint64 `json:"refused"`
	// Injected counts the packets that fault injection dropped.
	Injected uint64 `json:"injected"`
}

// A Counted is a Device or a QP that keeps counters.
type Counted interface {
	Counters() Counters
}

// A Linked is a QP that can name the link to its peer: "shm", "udp", "self"
// or "sim", or "" before it is connected.
type Linked interface {
	Link() string
}
