package soft

import (
	"reflect"
	"sync"

	"github.com/verbena-rdma/verbena/internal/driver"
)

// traffic is the counters that every QP needs. The rest are allocated when
// something first goes wrong.
type traffic struct {
	bytesSent, bytesReceived, oneCopyBytes uint64
	packetsSent, packetsReceived           uint64
	requests, doorbells                    uint64
}

// totals counts what belongs to no open QP.
type totals struct {
	mu       sync.Mutex
	counters driver.Counters
}

func (t *totals) update(f func(*driver.Counters)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	f(&t.counters)
}

func (q *QP) counters() *driver.Counters {
	if q.rare == nil {
		q.rare = new(driver.Counters)
	}
	return q.rare
}

// drop counts a packet that the QP discards.
func (q *QP) drop(counter *uint64, reason string) {
	if *counter++; q.dev.log != nil {
		q.dev.refused("packet", reason, "qp", q.num)
	}
}

func (d *Device) refused(what, reason string, args ...any) {
	if d.log != nil {
		d.log.Warn(what+" refused", append([]any{"reason", reason}, args...)...)
	}
}

func (q *QP) addCounters(c *driver.Counters) {
	t := &q.traffic
	c.BytesSent += t.bytesSent
	c.BytesReceived += t.bytesReceived
	c.OneCopyBytes += t.oneCopyBytes
	c.PacketsSent += t.packetsSent
	c.PacketsReceived += t.packetsReceived
	c.Requests += t.requests
	c.Doorbells += t.doorbells
	if q.rare != nil {
		addFields(reflect.ValueOf(c).Elem(), reflect.ValueOf(q.rare).Elem())
	}
}

func addFields(sum, v reflect.Value) {
	if v.Kind() != reflect.Struct {
		sum.SetUint(sum.Uint() + v.Uint())
		return
	}
	for i := range v.NumField() {
		addFields(sum.Field(i), v.Field(i))
	}
}

// Counters implements driver.Counted.
func (q *QP) Counters() (c driver.Counters) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.addCounters(&c)
	return c
}

// Counters implements driver.Counted. It visits every QP, so that the data path
// shares no counter.
func (d *Device) Counters() (c driver.Counters) {
	d.totals.update(func(t *driver.Counters) { c = *t })
	d.qps.each(func(q *QP) bool {
		q.mu.Lock()
		defer q.mu.Unlock()
		q.addCounters(&c)
		return true
	})
	return c
}

// EachQP visits the open QPs until visit returns false.
func (d *Device) EachQP(visit func(driver.QP) bool) {
	d.qps.each(func(q *QP) bool { return visit(q) })
}
