//go:build !linux

package bench

func peakRSS() int { return 0 }
