package docs

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"testing"

	"github.com/verbena-rdma/verbena/internal/testenv"
)

func TestREADMEProgramRuns(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("the program listens on a network address, which needs Linux")
	}
	readme, err := os.ReadFile("../README.md")
	if err != nil {
		t.Fatal(err)
	}
	program := regexp.MustCompile("(?s)```go\n(package main.*?)```").FindSubmatch(readme)
	if program == nil {
		t.Fatal("the README has no program")
	}
	file := filepath.Join(t.TempDir(), "main.go")
	if err := os.WriteFile(file, program[1], 0o600); err != nil {
		t.Fatal(err)
	}
	run := exec.CommandContext(t.Context(), testenv.Program(t, "go", "golang-go"), "run", file)
	// Off the network, so that another user's tests may have the RoCE port of 127.0.0.1.
	run.Env = append(os.Environ(), "VERBENA_LINK=shm")
	if out, err := run.CombinedOutput(); err != nil || string(out) != "hello, RDMA\n" {
		t.Errorf("the program printed %q: %v", out, err)
	}
}
