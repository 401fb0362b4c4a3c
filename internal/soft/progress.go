package soft

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/verbena-rdma/verbena/internal/link"
	"github.com/verbena-rdma/verbena/internal/mem"
)

// progress shares the driving of the device between pollers and the background
// goroutine. While the program polls, the goroutine naps and peers need not wake
// it. Otherwise it does the work, and sleeps in the kernel when there is none.
type progress struct {
	// polls counts the program's polls since the goroutine looked, up to enoughPolls.
	polls atomic.Int32
	// oneSided is set when a peer's write, read or atomic has been served.
	oneSided atomic.Bool
	// networked says that the newest packets came from a socket, which makes each poll a system call.
	networked atomic.Bool
	napping   atomic.Bool
	// sleepUntil is the goroutine's deadline while it sleeps, and otherwise zero.
	sleepUntil atomic.Int64
	stop       atomic.Bool
	done       chan struct{}

	_ [64]byte
	// beat counts all polls, without a lock, to space out looks at the clock.
	beat uint32
	_    [60]byte
}

const (
	enoughPolls = 16
	nap         = time.Millisecond
	// lingerPolls is how long the goroutine looks for more work before it sleeps.
	lingerPolls = 2048
	// vigilance is how many wake-ups the goroutine stays on call for, once it has
	// found one-sided work that a poller walked away from.
	vigilance = 8
)

var oneCore = runtime.NumCPU() == 1

func (p *progress) servedOneSided() {
	if !p.oneSided.Load() {
		p.oneSided.Store(true)
	}
}

func (p *progress) noteLink(k link.Kind) {
	if is := k == link.UDP; is != p.networked.Load() {
		p.networked.Store(is)
	}
}

// pollWeight is how many polls of shared memory one poll now counts for.
func (p *progress) pollWeight() uint32 {
	if p.networked.Load() {
		return 8
	}
	return 1
}

//go:norace
func (p *progress) nextBeat() uint32 {
	p.beat++
	return p.beat
}

// drive moves packets in and out, and reports whether there were any.
func (d *Device) drive() bool {
	received := d.fabric.Poll() > 0
	return d.backlog.run(d) || received
}

// Step does all that is due, and reports whether there was anything. It is what
// moves a device that has a Clock of its own.
func (d *Device) Step() bool {
	moved := d.drive()
	return d.runTimers() || moved
}

// NextDeadline returns when a timer is next due, if any is set.
func (d *Device) NextDeadline() (time.Duration, bool) {
	next := time.Duration(d.timers.next.Load())
	return next, next != never
}

// poll drives the device for a caller whose CQ is empty.
func (d *Device) poll() bool {
	p := &d.progress
	if p.polls.Load() < enoughPolls {
		p.polls.Add(1)
	}
	moved := d.drive()
	// Timers wait for a poll that has nothing better to do, but not for ever.
	if beat := p.nextBeat(); !moved && beat%32 == 0 || beat%256 == 0 {
		d.runTimers()
	}
	return moved
}

// pause lets others run during a long run of empty polls: whoever the caller
// is waiting for may need this very processor.
func (d *Device) pause(emptyPolls uint32) {
	if emptyPolls == 0 || d.progress.done == nil {
		return
	}
	if oneCore || emptyPolls%16 == 0 && emptyPolls*d.progress.pollWeight()%128 == 0 {
		mem.Yield()
	}
	if emptyPolls%4096 == 0 || oneCore && emptyPolls%16 == 0 {
		runtime.Gosched()
	}
}

// handOver tells the goroutine that a poller is about to wait.
func (d *Device) handOver() {
	p := &d.progress
	p.polls.Store(0)
	if p.napping.Load() && p.napping.Swap(false) {
		d.fabric.Wake()
	}
}

// wakeBefore wakes the goroutine if it would sleep past a new deadline.
func (d *Device) wakeBefore(at time.Duration) {
	until := &d.progress.sleepUntil
	if old := until.Load(); int64(at) < old && until.CompareAndSwap(old, 0) {
		d.fabric.Wake()
	}
}

// wakeSleeper wakes the goroutine unless it is napping.
func (d *Device) wakeSleeper() { d.wakeBefore(0) }

func (d *Device) background() {
	p := &d.progress
	defer close(p.done)
	onCall, napped := 0, false
	for !p.stop.Load() {
		p.napping.Store(true)
		if p.polls.Swap(0) >= enoughPolls && onCall == 0 {
			d.fabric.Sleep(nap, false)
			napped = true
			continue
		}
		p.napping.Store(false)

		p.oneSided.Store(false)
		worked := d.drive()
		if (napped || onCall > 0) && p.oneSided.Load() && p.polls.Load() == 0 {
			onCall = vigilance
		} else if onCall > 0 {
			onCall--
		}
		napped = false
		if d.runTimers(); !worked || !d.linger() {
			d.sleep()
		}
	}
}

// linger keeps driving while work keeps coming. It returns true if the program
// has taken over.
func (d *Device) linger() bool {
	p := &d.progress
	weight := p.pollWeight()
	for idle := uint32(0); idle < lingerPolls && !p.stop.Load(); idle += weight {
		if p.polls.Load() >= enoughPolls {
			return true
		}
		moved := d.drive()
		if p.nextBeat()%32 == 0 {
			d.runTimers()
		}
		if moved {
			idle = 0
		} else if oneCore {
			break
		} else if idle%128 == 0 {
			// The work may have woken a goroutine or a peer that needs this processor.
			runtime.Gosched()
			mem.Yield()
		}
	}
	return false
}

func (d *Device) sleep() {
	p := &d.progress
	// From here on, whoever adds a timer or a backlog sees that it must wake us.
	p.sleepUntil.Store(int64(never))
	defer p.sleepUntil.Store(0)
	if d.backlog.waiting.Load() > 0 {
		p.sleepUntil.Store(0)
		if d.backlog.run(d) {
			return
		}
		p.sleepUntil.Store(int64(never))
	}
	wait := time.Duration(-1)
	if next, ok := d.NextDeadline(); ok {
		if wait = next - d.now(); wait <= 0 {
			return
		}
		p.sleepUntil.CompareAndSwap(int64(never), int64(next))
	}
	d.fabric.Sleep(wait, true)
}

func (d *Device) stopBackground() {
	if p := &d.progress; p.done != nil {
		p.stop.Store(true)
		d.fabric.Wake()
		<-p.done
	}
}
