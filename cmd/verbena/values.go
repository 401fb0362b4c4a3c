package main

import (
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"github.com/verbena-rdma/verbena/internal/settings"
)

// A size is a flag in bytes: 65536, 64k, 64KiB.
type size int

func (s *size) UnmarshalText(text []byte) error {
	n, err := settings.ParseSize(string(text))
	*s = size(n)
	return err
}

// A count is a flag that is a whole number above 0.
type count int

func (c *count) UnmarshalText(text []byte) error {
	n, err := strconv.Atoi(strings.NewReplacer(" ", "", "_", "").Replace(strings.TrimSpace(string(text))))
	if *c = count(n); err != nil || n < 1 {
		return fmt.Errorf("%q is not a whole number above 0", text)
	}
	return nil
}

// A seconds is a flag that is a number of seconds, or a duration with its unit.
type seconds time.Duration

func (s *seconds) UnmarshalText(text []byte) error {
	if n, err := strconv.ParseFloat(strings.TrimSpace(string(text)), 64); err == nil {
		if ns := n * float64(time.Second); ns >= 0 && ns < math.MaxInt64 {
			*s = seconds(ns)
			return nil
		}
		return fmt.Errorf("%q is not a length of time", text)
	}
	d, err := settings.ParseDuration(string(text))
	*s = seconds(d)
	return err
}

// An address is host:port, [::1]:7471 or :7471.
type address string

func (a *address) UnmarshalText(text []byte) error {
	_, _, err := settings.ParseHostPort(string(text))
	*a = address(strings.TrimSpace(string(text)))
	return err
}

// A choice is a flag whose placeholder lists its values, as in shm|udp.
type choice string

func (c *choice) Decode(ctx *kong.DecodeContext) error {
	var text string
	if err := ctx.Scan.PopValueInto("choice", &text); err != nil {
		return err
	}
	value, err := settings.ParseChoice(text, strings.Split(ctx.Value.Tag.PlaceHolder, "|")...)
	*c = choice(value)
	return err
}
