package mad

import "encoding/binary"

// layout states where each field lies, once for both directions, as byte
// offset, bit offset and width in bits.
func (m *Message) layout(c codec) {
	switch m.Kind {
	case REQ, SIDRREQ:
		field(c, &m.LocalID, 0, 0, 32)
		field(c, &m.ServiceID, 8, 0, 64)
	case SIDRREP:
		field(c, &m.RemoteID, 0, 0, 32)
	default:
		field(c, &m.LocalID, 0, 0, 32)
		field(c, &m.RemoteID, 4, 0, 32)
	}
	switch m.Kind {
	case REQ:
		field(c, &m.GUID, 16, 0, 64)
		field(c, &m.QKey, 28, 0, 32)
		field(c, &m.QPN, 32, 0, 24)
		field(c, &m.ResponderDepth, 35, 0, 8)
		field(c, &m.ReadDepth, 39, 0, 8)
		field(c, &m.RemoteTimeout, 43, 0, 5)
		field(c, &m.Transport, 43, 5, 2)
		field(c, &m.FlowControl, 43, 7, 1)
		field(c, &m.PSN, 44, 0, 24)
		field(c, &m.LocalTimeout, 47, 0, 5)
		field(c, &m.RetryCount, 47, 5, 3)
		field(c, &m.PKey, 48, 0, 16)
		field(c, &m.MTU, 50, 0, 4)
		field(c, &m.RNRRetry, 50, 5, 3)
		field(c, &m.MaxRetries, 51, 0, 4)
		field(c, &m.SRQ, 51, 4, 1)
		m.Path.layout(c)
	case MRA:
		field(c, &m.About, 8, 0, 2)
		field(c, &m.ServiceTimeout, 9, 0, 5)
	case REJ:
		field(c, &m.About, 8, 0, 2)
		field(c, &m.InfoLen, 9, 0, 7)
		field(c, &m.Reason, 10, 0, 16)
		field(c, &m.Info, 12, 0, 64)
	case REP:
		field(c, &m.QKey, 8, 0, 32)
		field(c, &m.QPN, 12, 0, 24)
		field(c, &m.PSN, 20, 0, 24)
		field(c, &m.ResponderDepth, 24, 0, 8)
		field(c, &m.ReadDepth, 25, 0, 8)
		field(c, &m.AckDelay, 26, 0, 5)
		field(c, &m.FlowControl, 26, 7, 1)
		field(c, &m.RNRRetry, 27, 0, 3)
		field(c, &m.SRQ, 27, 3, 1)
		field(c, &m.GUID, 28, 0, 64)
	case DREQ:
		field(c, &m.QPN, 8, 0, 24)
	case SIDRREQ:
		field(c, &m.PKey, 4, 0, 16)
	case SIDRREP:
		field(c, &m.Reason, 4, 0, 8)
		field(c, &m.QPN, 8, 0, 24)
		field(c, &m.ServiceID, 12, 0, 64)
		field(c, &m.QKey, 20, 0, 32)
	}
}

func (p *Path) layout(c codec) {
	field(c, &p.LocalLID, 52, 0, 16)
	field(c, &p.RemoteLID, 54, 0, 16)
	c.bytes(p.LocalGID[:], 56)
	c.bytes(p.RemoteGID[:], 72)
	field(c, &p.FlowLabel, 88, 0, 20)
	field(c, &p.Rate, 91, 2, 6)
	field(c, &p.TrafficClass, 92, 0, 8)
	field(c, &p.HopLimit, 93, 0, 8)
	field(c, &p.ServiceLevel, 94, 0, 4)
	field(c, &p.AckTimeout, 95, 0, 5)
}

// A codec moves fields out of a message's body, or into one that was zeroed.
type codec struct {
	body []byte
	put  bool
}

func field[T uint8 | uint16 | uint32 | uint64](c codec, v *T, offset int, bit, width uint) {
	word := binary.BigEndian.Uint64(c.body[offset:])
	if c.put {
		binary.BigEndian.PutUint64(c.body[offset:], word|uint64(*v)<<(64-width)>>bit)
	} else {
		*v = T(word << bit >> (64 - width))
	}
}

func (c codec) bytes(v []byte, offset int) {
	if c.put {
		copy(c.body[offset:], v)
	} else {
		copy(v, c.body[offset:])
	}
}
