package cm

import "github.com/verbena-rdma/verbena/internal/driver"

// An EventType says what happened to an ID.
type EventType uint8

// The events, with the values of enum rdma_cm_event_type.
const (
	// EventRequest brings a new ID, which has its listener's handler and waits
	// for Accept or Reject.
	EventRequest EventType = 4
	// EventResponse tells a dialer that manages its own QP to make it ready and
	// call Establish.
	EventResponse EventType = 5
	// EventConnectError says that the QP could not be made ready.
	EventConnectError EventType = 6
	// EventUnreachable says that the peer fell silent, or refused a SIDR request.
	EventUnreachable EventType = 7
	// EventRejected says that the peer refused, or that nothing listens.
	EventRejected EventType = 8
	// EventEstablished says that the connection is up, or answers a SIDR request.
	EventEstablished EventType = 9
	// EventDisconnected says that either side ended the connection. As on Linux,
	// the QP keeps its state until Disconnect.
	EventDisconnected EventType = 10
)

// An Event is something that happened to an ID. Its slices are the handler's to keep.
type Event struct {
	Type EventType
	// Listener is the ID that an EventRequest arrived at.
	Listener *ID
	// Err is the cause of a failure or disconnection.
	Err error
	// Reason is the code of a REJ or the status of a SIDR reply, and 0 if the
	// peer sent neither.
	Reason int
	// Peer is what the peer sent, from its point of view: its ReadDepth is the
	// responder_resources of a C event. Data is padded with zeros, and is also
	// set for a rejection.
	Peer Params
	// Address reaches the peer after a SIDR reply.
	Address driver.Address
}

// Params are one side's part of a connection, or of a SIDR exchange.
type Params struct {
	driver.ConnParams
	// QP, if set, is a QP in StateInit that the manager takes through its states.
	// Otherwise the caller does that, with QPAttrs, and gives its number in QPN.
	QP  driver.QP
	QPN uint32
	// QKey is that of a SIDR reply; rdma_accept gives DatagramQKey.
	QKey             uint32
	SRQ, FlowControl bool
	// Knocks is how many more times Connect tries, 10 ms apart, while nothing listens.
	Knocks uint8
}

// A Handler receives the events of IDs, one at a time. It may call their
// methods, and must not block.
type Handler interface {
	Handle(*ID, Event)
}

// A HandlerFunc is a function that serves as a Handler.
type HandlerFunc func(*ID, Event)

// Handle calls f.
func (f HandlerFunc) Handle(id *ID, ev Event) { f(id, ev) }
