package bench

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"slices"
	"time"

	"github.com/verbena-rdma/verbena"
)

const roundTime = 100 * time.Millisecond

// A Client runs measurements against one server.
type Client struct {
	dev     *verbena.Device
	pd      *verbena.PD
	control control
	// wait, if set, waits for a server that this process started.
	wait func() error
}

// Dial connects to a server.
func Dial(ctx context.Context, dev *verbena.Device, address string) (*Client, error) {
	pd, err := dev.NewPD()
	if err != nil {
		return nil, err
	}
	c := &Client{dev: dev, pd: pd}
	if c.control.conn, err = pd.Dial(ctx, address, controlConfig()); err == nil && !greets(c.control.conn.Data()) {
		err = fmt.Errorf("what listens at %s is not this version of verbena bench", address)
	}
	if err != nil {
		pd.Close()
		return nil, err
	}
	return c, nil
}

// Close lets the server go.
func (c *Client) Close() error {
	ctx, cancel := context.WithTimeout(context.Background(), lastWord)
	defer cancel()
	// The server may be gone before its acknowledgement.
	_ = c.control.send(ctx, message{Step: stepLeave})
	err := c.pd.Close()
	if c.wait != nil {
		err = errors.Join(err, c.wait())
	}
	return err
}

// Run makes one measurement. With [ErrMismatch] it also returns what it had
// measured. After an error the Client can only be closed.
func (c *Client) Run(ctx context.Context, spec Spec) (Result, error) {
	result := Result{Op: spec.Op, Size: spec.Size, Link: string(c.control.conn.QP().Link())}
	if result.Link == "" {
		result.Link = c.dev.Name()
	}
	if err := spec.Check(); err != nil {
		return result, err
	}
	r, err := newRun(c.dev, spec, rand.Uint64())
	if err != nil {
		return result, err
	}
	defer r.close()
	ctx, stop := c.control.watch(ctx)
	defer stop()
	if err := c.measure(ctx, r, &result); err != nil {
		return result, c.control.giveUp(err)
	}
	result.Verified = true
	return result, nil
}

func (c *Client) measure(ctx context.Context, r *run, result *Result) error {
	answer, err := c.control.call(ctx, message{Step: stepStart, Spec: &r.Spec, Seed: r.seed})
	if err != nil {
		return err
	}
	r.server = netip.AddrPortFrom(c.control.conn.RemoteAddr().Addr(), answer.Port)
	start := time.Now()
	if err := r.open(ctx); err != nil {
		return err
	}
	connecting := time.Since(start)

	var samples []histogram
	if r.Latency {
		samples = make([]histogram, len(r.lanes))
	}
	if _, _, err := c.round(ctx, r, pace{time: min(roundTime, r.Duration/4), warmUp: true}, samples); err != nil {
		return err
	}
	clear(samples)
	var total uint64
	for elapsed := time.Duration(0); elapsed < r.Duration && err == nil; {
		count, took, roundErr := c.round(ctx, r, pace{time: min(roundTime, r.Duration-elapsed)}, samples)
		total, elapsed, err = total+count, elapsed+took, roundErr
		result.setRates(r, total, elapsed)
	}
	result.setLatency(r, samples)
	if err != nil {
		return err
	}

	if answer, err = c.control.call(ctx, message{Step: stepFinish}); err != nil || r.QPs == 0 {
		return err
	}
	result.Footprint = r.footprint()
	result.ConnectsPerSec = perSecond(float64(r.QPs), connecting)
	if theirs := answer.Footprint; theirs != nil {
		result.RSSBytes, result.PoolBytes = max(result.RSSBytes, theirs.RSSBytes), max(result.PoolBytes, theirs.PoolBytes)
	}
	return nil
}

// round returns the messages of all lanes, and the time from the first lane's start to the last one's end.
func (c *Client) round(ctx context.Context, r *run, p pace, samples []histogram) (total uint64, took time.Duration, err error) {
	if _, err := c.control.call(ctx, message{Step: stepRound}); err != nil {
		return 0, 0, err
	}
	counts, ends := make([]uint64, len(r.lanes)), make([]time.Duration, len(r.lanes))
	start := time.Now()
	err = inParallel(ctx, len(r.lanes), func(ctx context.Context, i int) (err error) {
		p, late := p, time.Since(start)
		if samples != nil {
			p.samples = &samples[i]
		}
		counts[i], ends[i], err = r.lanes[i].lead(ctx, p)
		ends[i] += late
		return err
	})
	if err != nil {
		return 0, 0, err
	}
	for _, n := range counts {
		total += n
	}
	if _, err = c.control.call(ctx, message{Step: stepCheck, Counts: counts}); err == nil {
		err = r.check(counts)
	}
	return total, slices.Max(ends), err
}

func (res *Result) setRates(r *run, count uint64, elapsed time.Duration) {
	if r.pingPong() {
		count *= 2
	}
	res.OpsPerSec = perSecond(float64(count), elapsed)
	res.BytesPerSec = math.Round(perSecond(float64(count)*float64(r.Size), elapsed))
}

func (res *Result) setLatency(r *run, samples []histogram) {
	if samples == nil {
		return
	}
	all := &samples[0]
	for i := 1; i < len(samples); i++ {
		all.merge(&samples[i])
	}
	res.Latency = &Latency{P50: int64(all.percentile(50)), P99: int64(all.percentile(99))}
	if r.pingPong() {
		res.P50, res.P99 = (res.P50+1)/2, (res.P99+1)/2
	}
}

// perSecond keeps two decimals only of a rate that is small enough to need them.
func perSecond(n float64, elapsed time.Duration) float64 {
	rate := n / max(elapsed, 1).Seconds()
	if rate < 1000 {
		return math.Round(rate*100) / 100
	}
	return math.Round(rate)
}
